// A build with the tests also compiles these for SM90, as twins.

#include "cuda/entries.cuh"
#include "cuda/jobs/kernel.cuh"
#include "families/sm100_tmem/consumer.cuh"

namespace anyfp4::core::sm100_tmem {
namespace {

// With fewer bits, one kernel serves both dtypes, and the format decides the block.
template <int kBlock>
struct Kernels {
  template <typename T, int kIndex>
  static auto at() {
    if constexpr (constexpr Kernel kKernel = kKernels[kIndex]; kKernel.quantizes()) {
      return jobs::kernel<Consumer<void, block_of(kKernel.input), kIndex>>;
    } else {
      return jobs::kernel<Consumer<T, kBlock, kIndex>>;
    }
  }
};

}  // namespace

const void* entry(size_t row, int block, Dtype dtype) {
  return block == 16 ? entry_of<Kernels<16>, kKernels.size()>(row, dtype)
                     : entry_of<Kernels<32>, kKernels.size()>(row, dtype);
}

const void* quantize_entry(InputFormat format, Dtype dtype) {
  return jobs::records_entry<Layout::kBlackwell>(format, dtype);
}

}  // namespace anyfp4::core::sm100_tmem
