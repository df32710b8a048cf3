#include "cuda/stream.h"
#include "families/sm100/workspace.h"

namespace anyfp4::core::sm100 {
namespace {

struct GroupedGemm {
  const void* entry = nullptr;
  int shared_bytes = 0;
  const char* (*launch)(const GroupedStep&, int sm_count, void* stream) = nullptr;
};

// On a twin it is the stand-in, which has no launch of its own.
GroupedGemm grouped_gemm([[maybe_unused]] InputFormat format, const Device& device) {
  GroupedGemm gemm;
  if (device.is_twin) {
    if constexpr (ANYFP4_WITH_STAND_IN) gemm.entry = stand_in_entry(format);
    return gemm;
  }
#if ANYFP4_WITH_TCGEN05_NVFP4
  visit_block_scaled(format, [&]<InputFormat kInput>() {
    gemm = {Tcgen05<kInput>::entry(), Tcgen05<kInput>::shared_bytes(), Tcgen05<kInput>::launch};
  });
#endif
  return gemm;
}

// Whether the grouped GEMM can write a linear layer's output itself.
bool takes_sums(const Work& work) {
  return work.problem.dtype == Dtype::kBf16 && reinterpret_cast<uintptr_t>(work.out) % 16 == 0 &&
         work.out_stride % 8 == 0 && work.problem.first.rows % 8 == 0;
}

void launch_gemm(const GroupedStep& step, InputFormat format, const Work& work) {
  const Device& device = work.backend->device();
  const GroupedGemm gemm = grouped_gemm(format, device);
  const Stream stream(*work.backend, {work.queue.stream, false});
  if (gemm.launch == nullptr) {
    const int groups = step.gemm.schedule.tile_count;
    return stream.launch(gemm.entry, step, grid_of(ceil_div(kStandInBlocks, groups), groups),
                         kStandInThreads);
  }
  stream.bind_context();
  if (const char* failure = gemm.launch(step, device.sm_count, work.queue.stream)) {
    fail(ANYFP4_DEVICE_ERROR, "CUTLASS failed while launching a kernel: {}", failure);
  }
}

void multiply(GemmStep gemm, InputFormat format, const Work& work, const GroupedWorkspace& layout,
              const Stream& stream) {
  const bool up = gemm.stage == Stage::kExpertsUp;
  const bool linear = gemm.stage == Stage::kLinear;
  const bool finishes = up || (linear && !takes_sums(work));
  QuantizeStep quantize = quantize_for(gemm, format, work, layout);
  const GroupedStep step{.gemm = gemm,
                         .x_block_scales = quantize.block_scales,
                         .sums = finishes ? work.scratch(layout.sums) : gemm.out,
                         .sums_stride = finishes ? round_up(gemm.rows(), 8) : gemm.out_stride,
                         .scratch = work.scratch(layout.descriptors),
                         .scale_rows = linear ? nullptr : work.scratch<int>(layout.scale_rows),
                         .row_scales = work.scratch<float>(layout.group_row_scales)};

  quantize.grouped = true;
  quantize.scale_rows = step.scale_rows;
  if (up) {
    quantize.rows = gemm.schedule.slots;
    quantize.tally = gemm.schedule.tally;
    quantize.follows_sort = false;
    quantize.slot_of_row = gemm.schedule.slot_of_row;
    quantize.routing = gemm.routing;
    quantize.weights_on_input = gemm.weights_on_input;
  }
  stream.launch(describe_entry(format), step, gemm.schedule.tile_count, kDescribeThreads);
  stream.quantize(quantize);
  launch_gemm(step, format, work);
  if (finishes) {
    stream.launch(finish_entry(work.problem.dtype), step, gemm.schedule.slots, kFinishThreads);
  }
}

void run_whole(const Work& work, const Plan& plan) {
  const GroupedWorkspace layout(work.problem, work.backend->device().sm_count);
  // A grouped GEMM cuts its own tiles, so it gets each expert's rows as one.
  const Sequence steps(work, plan, layout, static_cast<int>(work.problem.slots()), 1);
  const Stream stream(*work.backend, work.queue);
  stream.run(steps, plan, [&](const GemmStep& gemm, const Launch& /*launch*/) {
    multiply(gemm, plan.kernel().input, work, layout, stream);
  });
}

class Sm100Launcher final : public Launcher {
 public:
  void prepare(const Kernel& kernel, const Packed& weights, Dtype dtype,
               const Backend& backend) const override {
    const GroupedGemm gemm = grouped_gemm(kernel.input, backend.device());
    backend.load(describe_entry(kernel.input), 0);
    backend.load(gemm.entry, gemm.shared_bytes);
    backend.load(finish_entry(dtype), 0);
    prepare_to_quantize(kernel, weights, dtype, backend);
  }

  void run(const Work& work, const Plan& plan) const override {
    if (work.problem.is_moe() || takes_sums(work)) return run_whole(work, plan);
    for (int64_t first = 0; first < work.problem.tokens; first += kMostStagedTokens) {
      run_whole(work.piece(first, kMostStagedTokens), plan);
    }
  }
};

}  // namespace

const Launcher& launcher() {
  static const Sm100Launcher instance;
  return instance;
}

}  // namespace anyfp4::core::sm100
