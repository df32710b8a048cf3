// The portable prefill kernel in FP8, for the GPUs whose mma.sync has it.

#include "cuda/entries.cuh"
#include "cuda/sm80/prefill.cuh"

namespace anyfp4::core {
namespace {

template <int kBlock>
struct Sm89 {
  template <typename T, int kIndex>
  static const void* at() {
    void (*kernel)(GemmParams) = nullptr;
    if constexpr (kKernels[kIndex].family == Family::kPrefill && kKernels[kIndex].is_fp8()) {
      kernel = sm80::prefill<T, TiledLayout, kBlock, kIndex>;
    }
    return reinterpret_cast<const void*>(kernel);
  }
};

}  // namespace

const GemmEntries& sm89_entries(int block, Dtype dtype) {
  return block == 16 ? entries_of<Sm89<16>>(dtype) : entries_of<Sm89<32>>(dtype);
}

}  // namespace anyfp4::core
