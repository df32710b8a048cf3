#include "cuda/stream.h"
#include "families/per_slot/kernels.h"

namespace anyfp4::core::per_slot {
namespace {

UpParams up_params(const Sequence& steps, const Launch& launch) {
  // About what an H100 reads in the time between the two launches.
  constexpr int64_t kPrefetchBytes = 4 << 20;
  const GemmStep& up = steps.first;
  const Packed& down = steps.down.weights;
  const int64_t warps = int64_t{up.rows() / kStripRows} * launch.k_warps;  // to a slot
  const int64_t stride = round_up(ceil_div(down.expert_bytes, warps), 128);
  const int64_t share = round_up(ceil_div(kPrefetchBytes, warps * up.schedule.slots), 128);
  return {up,
          up.routing,
          up.schedule.slots,
          up.weights_on_input,
          up.activation,
          up.out_scale,
          down.data,
          down.expert_bytes,
          static_cast<uint32_t>(stride),
          static_cast<uint32_t>(std::min(stride, share))};
}

class PerSlotLauncher final : public Launcher {
 public:
  void prepare(const Kernel& /*kernel*/, const Packed& weights, Dtype dtype,
               const Backend& backend) const override {
    backend.load(entries(weights, dtype).up, kPortableSharedBytes);
    backend.load(entries(weights, dtype).down, kPortableSharedBytes);
  }

  // Only one block works out the router's weights, so the first launch can't use them.
  bool takes_logits(const Work& work, const RouteStep& route) const override {
    return work.problem.tokens == 1 && block_can_route(route) && route.padding == nullptr &&
           !work.moe.weights_on_input;
  }

  void run(const Work& work, const Plan& plan) const override {
    const Sequence steps(work, plan, WorkspaceLayout(work.problem, {}));
    const Dtype dtype = work.problem.dtype;
    const auto warps_of = [](const Launch& own) { return dim3(32, own.k_warps, own.row_warps); };
    const Stream stream(*work.backend, work.queue);
    stream.start(steps);

    UpParams up = up_params(steps, plan.first);
    size_t up_bytes = plan.first.shared_bytes;
    if (work.route != nullptr) {
      up.route = *work.route;
      up.choice_offset = static_cast<int>(std::max(up_bytes, sizeof(RouterScratch)));
      up_bytes = up.choice_offset + sizeof(RouterChoice);
    }
    const int64_t up_strips = int64_t{up.rows() / kStripRows} * up.slots;
    stream.launch(entries(up.weights, dtype).up, up,
                  grid_of(ceil_div(up_strips, plan.first.row_warps), 1), warps_of(plan.first),
                  up_bytes);

    DownParams down{steps.down, work.routing, work.moe.weights_on_input, work.moe.routed_scale,
                    plan.down.k_blocks};
    down.out = work.out;
    down.out_stride = work.out_stride;
    stream.launch(entries(down.weights, dtype).down, down,
                  grid_of(int64_t{down.outputs / kStripRows} * down.k_blocks, work.problem.tokens),
                  warps_of(plan.down), plan.down.shared_bytes, down.k_blocks);
  }
};

}  // namespace

const Launcher& launcher() {
  static const PerSlotLauncher instance;
  return instance;
}

}  // namespace anyfp4::core::per_slot
