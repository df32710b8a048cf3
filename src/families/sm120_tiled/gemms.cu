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

const void* entry(size_t row) { return entry_of<Kernels, kKernels.size()>(row, Dtype::kBf16); }

const void* quantize_entry(InputFormat format, Dtype dtype) {
  return visit_block_scaled(format, [&]<InputFormat kInput>() {
    return reinterpret_cast<const void*>(dtype == Dtype::kBf16 ? quantize_records<Bf16, kInput>
                                                               : quantize_records<Fp16, kInput>);
  });
}

}  // namespace anyfp4::core::sm120_tiled
