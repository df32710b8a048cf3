// The build compiles this file once for each layout and block size, so that they compile in
// parallel.

#include "cuda/entries.cuh"
#include "families/portable/decode.cuh"
#include "families/portable/prefill.cuh"
#include "families/portable/scalar.cuh"
#include "families/portable/wide_prefill.cuh"

namespace anyfp4::core::portable {
namespace {

template <typename L, int kBlock>
struct Kernels {
  template <typename T, int kIndex>
  static auto at() {
    constexpr Row kRow = kKernels[kIndex];
    void (*kernel)(BlockParams) = nullptr;
    if constexpr (kRow.loop == Loop::kDecode) kernel = decode<T, L, kBlock, kIndex>;
    if constexpr (kRow.loop == Loop::kPrefill && !kRow.is_fp8()) {
      kernel = prefill<T, L, kBlock, kIndex>;
    }
    if constexpr (kRow.loop == Loop::kWidePrefill && L::kLayout == Layout::kTiled) {
      kernel = wide_prefill<T, kBlock, kIndex>;
    }
    if constexpr (kRow.loop == Loop::kScalar) kernel = scalar<T, L, kBlock, kIndex>;
    return kernel;
  }
};

}  // namespace

template <typename L, int kBlock>
const void* entry(size_t row, Dtype dtype) {
  return entry_of<Kernels<L, kBlock>, kKernels.size()>(row, dtype);
}

template const void* entry<ANYFP4_LAYOUT, ANYFP4_BLOCK>(size_t, Dtype);

}  // namespace anyfp4::core::portable
