// The prefill kernel in FP8, for the GPUs whose mma.sync has it.

#include "cuda/entries.cuh"
#include "families/portable/prefill.cuh"

namespace anyfp4::core::portable {
namespace {

template <int kBlock>
struct Fp8Kernels {
  template <typename T, int kIndex>
  static auto at() {
    void (*kernel)(BlockParams) = nullptr;
    if constexpr (kKernels[kIndex].is_fp8()) kernel = prefill<T, TiledLayout, kBlock, kIndex>;
    return kernel;
  }
};

}  // namespace

const void* fp8_entry(size_t row, int block, Dtype dtype) {
  return block == 16 ? entry_of<Fp8Kernels<16>, kKernels.size()>(row, dtype)
                     : entry_of<Fp8Kernels<32>, kKernels.size()>(row, dtype);
}

}  // namespace anyfp4::core::portable
