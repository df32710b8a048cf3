// A build with the tests also compiles these for SM90, as twins.

#include "cuda/entries.cuh"
#include "families/sm120/gemm.cuh"

namespace anyfp4::core::sm120 {
namespace {

struct Kernels {
  template <typename T, int kIndex>
  static auto at() {
    return gemm<T, kIndex>;
  }
};

}  // namespace

const void* entry(size_t row, Dtype dtype) {
  return entry_of<Kernels, kKernels.size()>(row, dtype);
}

}  // namespace anyfp4::core::sm120
