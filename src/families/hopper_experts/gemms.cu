// The build compiles this file once for each block size, for sm_90a alone.

#include "cuda/entries.cuh"
#include "cuda/jobs/kernel.cuh"
#include "families/hopper_experts/consumer.cuh"

namespace anyfp4::core::hopper_experts {
namespace {

template <int kBlock>
struct Kernels {
  template <typename T, int kIndex>
  static auto at() {
    using In = std::conditional_t<kKernels[kIndex].is_fp8(), Fp8, T>;
    return jobs::kernel<Consumer<In, kBlock, kIndex>>;
  }
};

}  // namespace

template <int kBlock>
const void* entry(size_t row, Dtype dtype) {
  return entry_of<Kernels<kBlock>, kKernels.size()>(row, dtype);
}

template const void* entry<ANYFP4_BLOCK>(size_t, Dtype);

}  // namespace anyfp4::core::hopper_experts
