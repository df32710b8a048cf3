#include "cuda/stream.h"

#include "cuda/entry_points.h"
#include "cuda/occupancy.h"

namespace anyfp4::core {
namespace {

// The planner never asks for what this build lacks.
const void* quantize_entry_for([[maybe_unused]] InputFormat format,
                               [[maybe_unused]] int weight_block, [[maybe_unused]] Dtype dtype) {
  if constexpr (ANYFP4_WITH_QUANTIZE) {
    if (format == InputFormat::kFp8) return quantize_entry(dtype, weight_block);
  }
  if constexpr (ANYFP4_WITH_QUANTIZE_BLOCKS) {
    if (is_block_scaled(format)) return quantize_blocks_entry(dtype, format);
  }
  return nullptr;
}

// With dependent launch, the blocks would crowd onto the few SMs that the GEMM before them left
// idle, which costs 1 us. Asking for shared memory that they don't need holds each SM to its share.
int bytes_to_quantize(InputFormat format, int threads, int blocks, const Device& device) {
  const int share = ceil_div(blocks, device.sm_count);
  return std::max(shared_bytes_to_admit(share, device) - kQuantizeStaticBytes,
                  quantize_shared_bytes(format, threads));
}

}  // namespace

void prepare_to_quantize(const Kernel& kernel, const Packed& weights, Dtype dtype,
                         const Backend& backend) {
  if (!kernel.quantizes()) return;
  prepare_to_quantize(quantize_entry_for(kernel.input, weights.geometry.block, dtype), kernel.input,
                      backend);
}

void prepare_to_quantize(const void* entry, InputFormat format, const Backend& backend) {
  backend.load(entry, bytes_to_quantize(format, kQuantizeThreads, 1, backend.device()));
}

void Stream::start(const Sequence& steps) const {
  if (const auto& step = steps.input) {
    launch(input_entry(step->dtype), *step, step->tokens, kInputThreads);
  }
  if (const auto& step = steps.sort) {
    const int blocks = sort_blocks(step->schedule.slots, step->routing.experts);
    const int work = std::max(step->schedule.slots, step->routing.experts);
    const int threads = std::min(round_up(work, 32), kSortThreads);
    const bool is_short = is_short_sort(step->schedule.slots, step->routing.experts);
    if (blocks > 1) launch(count_entry(), *step, blocks, threads);
    launch(is_short ? short_sort_entry() : sort_entry(), *step, blocks, threads);
  }
}

void Stream::quantize(const QuantizeStep& step, const void* entry) const {
  const int to_a_row =
      std::min(round_up(ceil_div(step.columns, kChunkColumns), 32), kQuantizeThreads);
  const int rows = to_a_row == 32 ? 4 : 1;
  const int blocks = ceil_div(step.rows, rows);
  if (entry == nullptr) entry = quantize_entry_for(step.format, step.block, step.dtype);
  launch(entry, step, blocks, dim3(to_a_row, rows),
         bytes_to_quantize(step.format, to_a_row * rows, blocks, *device_));
}

void Stream::sum(SumStep step) const {
  step.outgrows_l2 = int64_t{2} * step.tokens * step.columns > device_->l2_bytes / 2;
  launch(sum_entry(step.dtype, step.form, step.routing.top_k), step,
         grid_of(step.tokens, ceil_div(step.columns, sum_columns(step.form))), kSumThreads);
}

void Stream::clear(const SumStep& step) const {
  launch(clear_entry(), step, std::min(step.tokens, 2 * device_->sm_count), kClearThreads);
}

void Stream::launch_with(const void* entry, const void* params, dim3 grid, dim3 block,
                         size_t shared, unsigned cluster) const {
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (queue_.dependent_launch) {
    attributes[count++] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                           .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (cluster > 1) {
    attributes[count++] = {.id = cudaLaunchAttributeClusterDimension,
                           .val = {.clusterDim = {cluster, 1, 1}}};
  }
  const cudaLaunchConfig_t config{.gridDim = grid,
                                  .blockDim = block,
                                  .dynamicSmemBytes = shared,
                                  .stream = static_cast<cudaStream_t>(queue_.stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  void* argument = const_cast<void*>(params);
  check_cuda(cudaLaunchKernelExC(&config, entry, &argument), "launching a kernel");
}

}  // namespace anyfp4::core
