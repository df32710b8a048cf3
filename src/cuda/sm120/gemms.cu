// The kernels for SM120 and SM121. A build with the tests also compiles them for SM90, as twins.

#include "cuda/entries.cuh"
#include "cuda/sm120/gemm.cuh"

namespace anyfp4::core {
namespace {

struct Sm120 {
  template <typename T, int kIndex>
  static const void* at() {
    void (*kernel)(GemmParams) = nullptr;
    if constexpr (kKernels[kIndex].family == Family::kSm120) kernel = sm120::gemm<T, kIndex>;
    return reinterpret_cast<const void*>(kernel);
  }
};

}  // namespace

const GemmEntries& sm120_entries(Dtype dtype) { return entries_of<Sm120>(dtype); }

}  // namespace anyfp4::core
