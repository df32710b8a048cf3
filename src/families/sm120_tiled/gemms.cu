// A build with the tests also compiles these for SM90, as twins.

#include "cuda/entries.cuh"
#include "cuda/jobs/kernel.cuh"
#include "families/sm120_tiled/consumer.cuh"

namespace anyfp4::core::sm120_tiled {
namespace {

struct Kernels {
  template <typename T, int kIndex>
  static auto at() {
    return jobs::kernel<Consumer<kIndex>>;
  }
};

}  // namespace

// One kernel serves both dtypes, and the format decides the block.
const void* entry(size_t row, int /*block*/, Dtype dtype) {
  return entry_of<Kernels, kKernels.size()>(row, dtype);
}

const void* quantize_entry(InputFormat format, Dtype dtype) {
  return jobs::records_entry<Layout::kTiled>(format, dtype);
}

}  // namespace anyfp4::core::sm120_tiled
