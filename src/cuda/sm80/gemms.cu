// Instantiates the registry's GPU kernels. The build compiles this file once for each layout and
// block size, so that they compile in parallel.

#include <utility>

#include "cuda/sm80/decode.cuh"
#include "cuda/sm80/prefill.cuh"
#include "cuda/sm80/scalar.cuh"

namespace anyfp4::core {
namespace {

template <typename T, typename L, int kBlock, int kIndex>
const void* entry() {
  constexpr Family kFamily = kKernels[kIndex].family;
  void (*kernel)(GemmParams) = nullptr;
  if constexpr (kFamily == Family::kDecode) kernel = sm80::decode<T, L, kBlock, kIndex>;
  if constexpr (kFamily == Family::kPrefill) kernel = sm80::prefill<T, L, kBlock, kIndex>;
  if constexpr (kFamily == Family::kScalar) kernel = sm80::scalar<T, L, kBlock, kIndex>;
  return reinterpret_cast<const void*>(kernel);
}

template <typename T, typename L, int kBlock, size_t... kIndices>
GemmEntries entries(std::index_sequence<kIndices...>) {
  return {entry<T, L, kBlock, kIndices>()...};
}

}  // namespace

template <typename L, int kBlock>
const GemmEntries& gemm_entries(Dtype dtype) {
  constexpr auto kAll = std::make_index_sequence<kKernels.size()>();
  static const GemmEntries bf16 = entries<Bf16, L, kBlock>(kAll);
  static const GemmEntries fp16 = entries<Fp16, L, kBlock>(kAll);
  return dtype == Dtype::kBf16 ? bf16 : fp16;
}

template const GemmEntries& gemm_entries<ANYFP4_LAYOUT, ANYFP4_BLOCK>(Dtype);

}  // namespace anyfp4::core
