// The portable kernels. The build compiles this file once for each layout and block size, so that
// they compile in parallel.

#include "cuda/entries.cuh"
#include "cuda/sm80/decode.cuh"
#include "cuda/sm80/per_slot.cuh"
#include "cuda/sm80/prefill.cuh"
#include "cuda/sm80/scalar.cuh"

namespace anyfp4::core {
namespace {

template <typename L, int kBlock>
struct Portable {
  template <typename T, int kIndex>
  static const void* at() {
    constexpr Family kFamily = kKernels[kIndex].family;
    void (*kernel)(GemmParams) = nullptr;
    if constexpr (kFamily == Family::kPerSlot) kernel = sm80::per_slot_up<T, L, kBlock, kIndex>;
    if constexpr (kFamily == Family::kDecode) kernel = sm80::decode<T, L, kBlock, kIndex>;
    if constexpr (kFamily == Family::kPrefill && !kKernels[kIndex].is_fp8()) {
      kernel = sm80::prefill<T, L, kBlock, kIndex>;
    }
    if constexpr (kFamily == Family::kScalar) kernel = sm80::scalar<T, L, kBlock, kIndex>;
    return reinterpret_cast<const void*>(kernel);
  }
};

template <typename L, int kBlock>
struct DownAndSum {
  template <typename T, int kIndex>
  static const void* at() {
    void (*kernel)(GemmParams) = nullptr;
    if constexpr (kKernels[kIndex].family == Family::kPerSlot) {
      kernel = sm80::per_slot_down<T, L, kBlock, kIndex>;
    }
    return reinterpret_cast<const void*>(kernel);
  }
};

}  // namespace

template <typename L, int kBlock>
const GemmEntries& gemm_entries(Dtype dtype) {
  return entries_of<Portable<L, kBlock>>(dtype);
}

template <typename L, int kBlock>
const GemmEntries& down_and_sum_entries(Dtype dtype) {
  return entries_of<DownAndSum<L, kBlock>>(dtype);
}

template const GemmEntries& gemm_entries<ANYFP4_LAYOUT, ANYFP4_BLOCK>(Dtype);
template const GemmEntries& down_and_sum_entries<ANYFP4_LAYOUT, ANYFP4_BLOCK>(Dtype);

}  // namespace anyfp4::core
