#include "layer/layer.h"

#include <numeric>

#include "base/error.h"
#include "base/warn.h"
#include "format/names.h"
#include "layer/arrays.h"
#include "layer/multiply.h"

namespace anyfp4::core {
namespace {

GemmStep gemm_of(const Projection& projection, const std::optional<InPlaceWeight>& given,
                 Stage stage, Dtype dtype) {
  return {.stage = stage,
          .dtype = dtype,
          .weights = given ? pointing_at(*given, projection.packed) : projection.packed,
          .outputs = static_cast<int>(projection.shape.rows),
          .inputs = static_cast<int>(projection.shape.columns)};
}

Partials partials_of(const Plan& plan, Dtype dtype) {
  if (has_bf16_partials(plan.arithmetic(), dtype)) return Partials::kBf16;
  return plan.down.kernel->family == Family::kExperts ? Partials::kPairedFp32 : Partials::kFp32;
}

Schedule schedule_of(const Problem& batch, const Plan& plan) {
  const Kernel& kernel = *plan.first.kernel;
  const auto slots = static_cast<int>(batch.slots());
  // A grouped GEMM cuts its own tiles, so it gets each expert's rows as one.
  const bool grouped = kernel.family == Family::kTcgen05;
  const int tile_tokens = grouped ? slots : plan.tile_tokens;
  return {.slots = slots,
          .tile_tokens = tile_tokens,
          .tile_multiple = grouped ? 1 : std::min(kernel.token_multiple(), tile_tokens),
          .tile_count = static_cast<int>(most_tiles(batch, tile_tokens, plan.sorts))};
}

}  // namespace

Layer::Layer(const Backend& backend, const MoeOptions& moe, size_t workspace_limit)
    : backend_(&backend),
      device_(backend.tuned_device()),
      moe_(moe),
      workspace_limit_(workspace_limit != 0 ? workspace_limit : SIZE_MAX) {}

Layer::Layer(const LayerSpec& spec, const Backend& backend, std::optional<Layout> layout)
    : Layer(backend, spec.moe, spec.workspace_limit) {
  validate(spec);
  problem_.first = fused_shape(spec.parts);
  problem_.precision = spec.precision;
  if (spec.down) {
    problem_.down = spec.down->shape;
    problem_.experts = std::ssize(spec.down->experts);
  }
  problem_.layout = layout.value_or(default_layout(problem_, *device_));
  require((problem_.layout == Layout::kPanel) != device_->is_gpu(),
          "no kernel on {} reads the {} layout", backend.name(), name_of(problem_.layout));
  if (!layout) suggest_tuning();

  const bool gated = spec.down && spec.moe.activation.gated();
  first_ = pack_projection(backend, problem_.layout, spec.parts,
                           gated ? Role::kGatedInput : Role::kInput);
  if (spec.down) down_ = pack_projection(backend, problem_.layout, {&*spec.down, 1}, Role::kDown);
  problem_.scale_span = std::max(first_.scale_span, down_.scale_span);
}

Layer::Layer(const InPlaceSpec& spec, const Backend& backend)
    : Layer(backend, spec.moe, spec.workspace_limit) {
  validate_experts(spec.experts, "weights in place");
  validate(spec.moe);
  const bool moe = spec.experts > 0;
  first_ = in_place_projection(backend, spec.outputs, spec.inputs, spec.experts,
                               moe && spec.moe.activation.gated());
  if (moe) down_ = in_place_projection(backend, spec.inputs, spec.outputs, spec.experts, false);
  problem_ = {.first = first_.shape,
              .down = down_.shape,
              .experts = spec.experts,
              .layout = Layout::kBlackwell,
              .in_place = true,
              .precision = spec.precision};
  suggest_tuning();
}

void Layer::suggest_tuning() const {
  if (!awaits_admission(problem_, *device_)) return;
  warn_once(fmt::format(
      "{} has native FP4 kernels, which are used once `anyfp4 tune` has checked them on it",
      device_->name));
}

Problem Layer::problem(int64_t tokens, int64_t top_k, Dtype dtype) const {
  Problem problem = problem_;
  problem.tokens = tokens;
  problem.top_k = problem.is_moe() ? top_k : 1;
  problem.dtype = dtype;
  return problem;
}

WorkspaceLayout Layer::layout_of(const Problem& batch) const {
  return workspace_layout(batch, *device_, first_.pre_quant_scale != nullptr);
}

size_t Layer::workspace_bytes(int64_t tokens, int64_t top_k) const {
  const size_t whole = layout_of(problem(tokens, top_k, Dtype::kBf16)).bytes;
  if (whole <= workspace_limit_) return whole;
  const size_t least = layout_of(problem(1, top_k, Dtype::kBf16)).bytes;
  require(least <= workspace_limit_, "workspace_limit is {} bytes, but one token needs {}",
          workspace_limit_, least);
  return workspace_limit_;
}

Problem Layer::piece(const Call& call) const {
  const auto of = [&](int64_t tokens) {
    Problem result = problem(tokens, call.routing.top_k, call.dtype);
    if (call.routing.expert_map != nullptr) result.routed_experts = call.routing.expert_map_size;
    return result;
  };
  if (workspace_bytes(call.tokens, call.routing.top_k) < workspace_limit_) return of(call.tokens);
  int64_t fits = 1;
  for (int64_t too_many = call.tokens + 1; too_many - fits > 1;) {
    const int64_t middle = std::midpoint(fits, too_many);
    (layout_of(of(middle)).bytes <= workspace_limit_ ? fits : too_many) = middle;
  }
  return of(ceil_div(call.tokens, ceil_div(call.tokens, fits)));
}

void Layer::validate_weights(const Call& call) const {
  const auto check = [](const char* name, const std::optional<InPlaceWeight>& given, bool wanted) {
    require(given.has_value() == wanted, "this layer {} {}", wanted ? "needs a" : "takes no", name);
    if (given) validate(*given, name);
  };
  check("weight", call.weight, problem_.in_place);
  check("down_weight", call.down_weight, problem_.in_place && problem_.is_moe());
}

void Layer::validate_arrays(const Call& call, size_t workspace_bytes) const {
  const bool on_gpu = device_->is_gpu();
  const int64_t element = bytes_of(call.dtype);
  require_array("x", call.x, on_gpu ? 16 : element);
  require_array("out", call.out, element);
  require_stride("x_stride", call.x_stride, inputs());
  require_stride("out_stride", call.out_stride, outputs());
  require(!on_gpu || call.x_stride % 8 == 0,
          "the rows of x must start at multiples of 16 bytes, but x_stride is {}", call.x_stride);
  require(call.workspace_bytes >= workspace_bytes, "the workspace has {} bytes; this call needs {}",
          call.workspace_bytes, workspace_bytes);
  if (workspace_bytes > 0) require_array("workspace", call.workspace, 16);
  const Extent x(call.x, call.tokens, call.x_stride, inputs(), element);
  const Extent out(call.out, call.tokens, call.out_stride, outputs(), element);
  const Extent workspace(call.workspace, 1, 0, static_cast<int64_t>(workspace_bytes), 1);
  require(!out.overlaps(x), "out must not overlap x");
  require(workspace_bytes == 0 || !(workspace.overlaps(x) || workspace.overlaps(out)),
          "the workspace must not overlap x or out");
  if (!problem_.is_moe()) return;

  const Routing& routing = call.routing;
  require(routing.ids_dtype >= Dtype::kInt32, "expert ids must be int32 or int64, not {}",
          name_of(routing.ids_dtype));
  require(routing.weights_dtype <= Dtype::kFp32, "expert weights must be floating point, not {}",
          name_of(routing.weights_dtype));
  require_array("expert_ids", routing.ids, bytes_of(routing.ids_dtype));
  require_array("expert_weights", routing.weights, bytes_of(routing.weights_dtype));
  if (routing.expert_map != nullptr) require_array("expert_map", routing.expert_map, 4);
}

Plan Layer::plan(const Call& call) const { return select_plan(piece(call), *device_, call.kernel); }

void Layer::run(const Call& call, const Plan& plan) const {
  if (call.tokens == 0) return;
  validate_arrays(call, workspace_bytes(call.tokens, call.routing.top_k));
  validate_weights(call);
  Call part = call;
  // A linear GEMM would load its weights early, while the kernel before it may be writing them.
  if (problem_.in_place && !problem_.is_moe()) part.queue.dependent_launch = false;
  if (part.x_stride == 0) part.x_stride = inputs();
  if (part.out_stride == 0) part.out_stride = outputs();
  int64_t most = piece(call).tokens;
  if (!problem_.is_moe() && plan.first.kernel->family == Family::kTcgen05 &&
      !takes_grouped_sums(part.out, part.out_stride, outputs(), call.dtype)) {
    most = std::min<int64_t>(most, kMostStagedTokens);
  }
  for (int64_t first = 0; first < call.tokens; first += most) {
    const auto offset = [&](int64_t stride, Dtype dtype) {
      return first * stride * bytes_of(dtype);
    };
    part.tokens = std::min(most, call.tokens - first);
    part.x = static_cast<const uint8_t*>(call.x) + offset(part.x_stride, call.dtype);
    part.out = static_cast<uint8_t*>(call.out) + offset(part.out_stride, call.dtype);
    if (const Routing& all = call.routing; problem_.is_moe()) {
      part.routing.ids = static_cast<const uint8_t*>(all.ids) + offset(all.top_k, all.ids_dtype);
      part.routing.weights =
          static_cast<const uint8_t*>(all.weights) + offset(all.top_k, all.weights_dtype);
    }
    run_piece(part, plan);
  }
}

void Layer::run_piece(const Call& call, const Plan& plan) const {
  const Problem batch = problem(call.tokens, call.routing.top_k, call.dtype);
  const bool on_gpu = device_->is_gpu();
  const WorkspaceLayout layout = layout_of(batch);
  auto* workspace = static_cast<uint8_t*>(call.workspace);
  const auto tokens = static_cast<int>(call.tokens);

  const Multiplier multiply{*backend_, call.queue, workspace, layout};

  GemmStep first =
      gemm_of(first_, call.weight, batch.is_moe() ? Stage::kExpertsUp : Stage::kLinear, call.dtype);
  first.x = call.x;
  first.x_stride = call.x_stride;
  first.schedule = schedule_of(batch, plan);
  if (first_.pre_quant_scale != nullptr || !on_gpu) {
    backend_->run(InputStep{.x = first.x,
                            .x_stride = first.x_stride,
                            .scale = first_.pre_quant_scale,
                            .out = workspace + layout.input,
                            .tokens = tokens,
                            .columns = first.inputs,
                            .dtype = call.dtype},
                  call.queue);
    first.x = workspace + layout.input;
    first.x_stride = inputs();
  }
  if (!batch.is_moe()) {
    first.out = call.out;
    first.out_stride = call.out_stride;
    multiply(first, first_, plan.first);
    return;
  }

  first.routing = call.routing;
  first.routing.experts = static_cast<int>(batch.experts);
  if (plan.sorts) {
    first.schedule.tiles = reinterpret_cast<TokenTile*>(workspace + layout.tiles);
    first.schedule.slot_of_row = reinterpret_cast<int*>(workspace + layout.slot_of_row);
    first.schedule.row_of_slot = reinterpret_cast<int*>(workspace + layout.row_of_slot);
    first.schedule.tally = reinterpret_cast<Tally*>(workspace + layout.tally);
    backend_->run(SortStep{first.routing, first.schedule,
                           reinterpret_cast<int*>(workspace + layout.counters)},
                  call.queue);
  }

  GemmStep down = gemm_of(down_, call.down_weight, Stage::kExpertsDown, call.dtype);
  first.outputs = down.inputs;
  first.out = workspace + layout.hidden;
  first.out_stride = down.inputs;
  first.activation = moe_.activation;
  first.weights_on_input = moe_.weights_on_input;
  first.out_scale = down_.pre_quant_scale;
  first.down_weights = down.weights.data;
  first.down_expert_bytes = down.weights.expert_bytes;

  down.x = first.out;
  down.x_stride = first.out_stride;
  down.out = workspace + layout.partials;
  down.out_stride = down.outputs;
  down.partials = partials_of(plan, call.dtype);
  down.routing = first.routing;
  down.schedule = first.schedule;
  if (plan.fusion == Fusion::kDownAndSum) {
    down.stage = Stage::kExpertsDownAndSum;
    down.out = call.out;
    down.out_stride = call.out_stride;
    down.weights_on_input = moe_.weights_on_input;
    down.sum_scale = moe_.routed_scale;
  }
  if (plan.fusion == Fusion::kBothGemms) {
    backend_->run(first, down, plan.first, call.queue);
  } else {
    multiply(first, first_, plan.first);
    multiply(down, down_, plan.down);
  }
  if (plan.fusion == Fusion::kDownAndSum) return;

  backend_->run(SumStep{.routing = first.routing,
                        .row_of_slot = first.schedule.row_of_slot,
                        .partials = down.out,
                        .form = down.partials,
                        .weighted = !moe_.weights_on_input,
                        .scale = moe_.routed_scale,
                        .out = call.out,
                        .out_stride = call.out_stride,
                        .tokens = tokens,
                        .columns = down.outputs,
                        .dtype = call.dtype},
                call.queue);
}

}  // namespace anyfp4::core
