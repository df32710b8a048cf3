// Hopper's kernels. The build compiles this file once for each block size, for sm_90a alone.

#include "cuda/entries.cuh"
#include "cuda/sm90/gemm.cuh"

namespace anyfp4::core {
namespace {

template <int kBlock>
struct Hopper {
  template <typename T, int kIndex>
  static const void* at() {
    void (*kernel)(WgmmaParams) = nullptr;
    if constexpr (kKernels[kIndex].family == Family::kWgmma) kernel = sm90::gemm<T, kBlock, kIndex>;
    return reinterpret_cast<const void*>(kernel);
  }
};

}  // namespace

template <int kBlock>
const GemmEntries& wgmma_entries(Dtype dtype) {
  return entries_of<Hopper<kBlock>>(dtype);
}

template const GemmEntries& wgmma_entries<ANYFP4_BLOCK>(Dtype);

}  // namespace anyfp4::core
