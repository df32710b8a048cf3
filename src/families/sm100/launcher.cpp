#include "cuda/stream.h"
#include "families/sm100/workspace.h"

namespace anyfp4::core::sm100 {
namespace {

// On a twin it is the stand-in, which has no launch of its own.
Tcgen05 gemm_of(const Kernel& kernel, const Device& device) {
  Tcgen05 gemm;
  if (device.is_twin) {
    if constexpr (ANYFP4_WITH_STAND_IN) gemm.entry = stand_in_entry(kernel.input);
    return gemm;
  }
#if ANYFP4_WITH_TCGEN05
  if (is_dense(kernel)) return dense_gemm();
  gemm =
      visit_block_scaled(kernel.input, []<InputFormat kInput>() { return grouped_gemm<kInput>(); });
#endif
  return gemm;
}

// Whether the GEMM can write a linear layer's output itself.
bool takes_sums(const Work& work) {
  return work.problem.dtype == Dtype::kBf16 && reinterpret_cast<uintptr_t>(work.out) % 16 == 0 &&
         work.out_stride % 8 == 0 && work.problem.first.rows % 8 == 0 && !work.problem.activates;
}

void launch_gemm(const GroupedStep& step, const Kernel& kernel, const Work& work) {
  const Device& device = work.backend->device();
  const Tcgen05 gemm = gemm_of(kernel, device);
  const Stream stream(*work.backend, {work.queue.stream, false});
  if (gemm.launch == nullptr) {
    const int groups = step.gemm.schedule.tile_count;
    return stream.launch(gemm.entry, step, grid_of(ceil_div(kStandInBlocks, groups), groups),
                         kStandInThreads);
  }
  stream.bind_context();
  if (const char* failure = gemm.launch(step, gpu_of(device), work.queue.stream)) {
    fail(ANYFP4_DEVICE_ERROR, "CUTLASS failed while launching a kernel: {}", failure);
  }
}

void multiply(GemmStep gemm, const Kernel& kernel, const Work& work, const GroupedWorkspace& layout,
              const Stream& stream) {
  const bool up = gemm.stage == Stage::kExpertsUp;
  const bool linear = gemm.stage == Stage::kLinear;
  const bool finishes = up || (linear && !takes_sums(work));
  QuantizeStep quantize = quantize_for(gemm, kernel.input, work, layout);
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
  if (!is_dense(kernel) || work.backend->device().is_twin) {
    stream.launch(describe_entry(kernel.input), step, gemm.schedule.tile_count, kDescribeThreads);
  }
  stream.quantize(quantize);
  launch_gemm(step, kernel, work);
  if (finishes) {
    stream.launch(finish_entry(work.problem.dtype), step, gemm.schedule.slots, kFinishThreads);
  }
}

// The GEMMs cut their own tiles, so the sort's tiles are whole groups.
void run_in_groups(const Work& work, const Plan& plan, int64_t group_tokens) {
  const GroupedWorkspace layout(work.problem, work.backend->device());
  const auto longest = static_cast<int>(std::min(group_tokens, work.problem.slots()));
  const Sequence steps(work, plan, layout, longest, 1);
  const Stream stream(*work.backend, work.queue);
  stream.run(steps, plan, [&](const GemmStep& gemm, const Launch& /*launch*/) {
    multiply(gemm, plan.kernel(), work, layout, stream);
  });
}

class Sm100Launcher final : public Launcher {
 public:
  void prepare(const Kernel& kernel, const Packed& weights, Dtype dtype,
               const Backend& backend) const override {
    const Tcgen05 gemm = gemm_of(kernel, backend.device());
    backend.load(describe_entry(kernel.input), 0);
    backend.load(gemm.entry, gemm.shared_bytes);
    backend.load(finish_entry(dtype), 0);
    prepare_to_quantize(kernel, weights, dtype, backend);
  }

  void run(const Work& work, const Plan& plan) const override {
    const Problem& problem = work.problem;
    const Kernel& kernel = plan.kernel();
    int64_t most = is_dense(kernel)
                       ? problem.tokens
                       : most_group_tokens(problem, kernel.input, work.backend->device());
    if (problem.is_moe()) return run_in_groups(work, plan, most);
    if (!takes_sums(work)) most = std::min<int64_t>(most, kMostStagedTokens);
    for (int64_t first = 0; first < problem.tokens; first += most) {
      run_in_groups(work.piece(first, most), plan, most);
    }
  }
};

}  // namespace

const Launcher& launcher() {
  static const Sm100Launcher instance;
  return instance;
}

}  // namespace anyfp4::core::sm100
