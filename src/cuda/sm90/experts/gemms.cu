// Hopper's MoE kernels. The build compiles this file once for each block size, for sm_90a alone.

#include "cuda/entries.cuh"
#include "cuda/sm90/experts/kernel.cuh"

namespace anyfp4::core {
namespace {

template <int kBlock>
struct Experts {
  template <typename T, int kIndex>
  static const void* at() {
    using In = std::conditional_t<kKernels[kIndex].is_fp8(), Fp8, T>;
    void (*kernel)(ExpertsParams) = nullptr;
    if constexpr (kKernels[kIndex].family == Family::kExperts) {
      kernel = sm90::experts::kernel<In, kBlock, kIndex>;
    }
    return reinterpret_cast<const void*>(kernel);
  }
};

}  // namespace

template <int kBlock>
const GemmEntries& experts_entries(Dtype dtype) {
  return entries_of<Experts<kBlock>>(dtype);
}

template const GemmEntries& experts_entries<ANYFP4_BLOCK>(Dtype);

}  // namespace anyfp4::core
