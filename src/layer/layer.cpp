#include "layer/layer.h"

#include <numeric>

#include "base/error.h"
#include "base/warn.h"
#include "format/names.h"

namespace anyfp4::core {
namespace {

// Choosing takes half as long as a launch, and a model's step asks for the same few plans in turn.
Plan remembered_plan(const Problem& problem, const Device& device) {
  struct Entry {
    Problem problem;
    uint64_t device_serial = 0;
    Plan plan;
  };
  thread_local std::array<Entry, 8> recent;
  thread_local size_t next = 0;
  for (const Entry& entry : recent) {
    if (entry.problem == problem && entry.device_serial == device.serial) return entry.plan;
  }
  const Plan plan = select_plan(problem, device);
  recent.at(next++ % recent.size()) = {problem, device.serial, plan};
  return plan;
}

}  // namespace

Layer::Layer(const Backend& backend, const MoeOptions& moe, size_t workspace_limit)
    : backend_(&backend),
      device_(backend.tuned_device()),
      moe_(moe),
      workspace_limit_(workspace_limit != 0 ? workspace_limit : SIZE_MAX) {}

Layer::Layer(const LayerSpec& spec, const Backend& backend, std::optional<Layout> layout,
             const Allocator& allocate)
    : Layer(backend, spec.moe, spec.workspace_limit) {
  validate(spec);
  problem_.first = fused_shape(spec.parts);
  problem_.precision = spec.precision;
  problem_.batch_invariant = spec.batch_invariant;
  problem_.atomic_sum = spec.atomic_sum;
  problem_.activates = spec.activates;
  problem_.gated = spec.activates && spec.gated();
  if (spec.down) {
    problem_.down = spec.down->shape;
    problem_.shared = spec.shared_pieces();
    problem_.experts = std::ssize(spec.down->experts) + problem_.shared;
  }
  if (!layout) seek_native_kernels();
  problem_.layout = layout.value_or(default_layout(problem_, *device_));
  require((problem_.layout == Layout::kPanel) != device_->is_gpu(),
          "no kernel on {} reads the {} layout", backend.name(), name_of(problem_.layout));
  adopt(Storage(spec, backend, problem_.layout, allocate));
  prepare();
}

Layer::Layer(const InPlaceSpec& spec, const Backend& backend, Admission admission)
    : Layer(backend, spec.moe, spec.workspace_limit) {
  validate_experts(spec.experts, "weights in place");
  validate(spec.moe);
  first_ = first_in_place(spec);
  if (spec.experts > 0) down_ = down_in_place(spec);
  problem_ = {.first = first_.shape,
              .down = down_.shape,
              .experts = spec.experts,
              .layout = Layout::kBlackwell,
              .in_place = true,
              .in_halves = first_.packed.gate_run > kShortRun,
              .precision = spec.precision,
              .batch_invariant = spec.batch_invariant,
              .atomic_sum = spec.atomic_sum};
  if (admission == Admission::kIfUseful) seek_native_kernels();
  prepare();
}

Layer Layer::rebound(std::span<void* const> arrays) const {
  require(!problem_.in_place, "a layer that reads its weights in place has no storage");
  Layer layer = *this;
  layer.adopt(storage_.rebound(arrays));
  return layer;
}

void Layer::adopt(Storage storage) {
  storage_ = std::move(storage);
  first_ = storage_.first();
  down_ = storage_.down();
  problem_.scales_input = first_.pre_quant_scale != nullptr;
  problem_.has_down_bias = down_.packed.bias != nullptr;
  problem_.scale_span = storage_.scale_span();
  problem_.lean = storage_.lean();
}

void Layer::prepare() const {
  for (const Kernel& kernel : all_kernels()) {
    if (kernel.launcher == nullptr) continue;
    if (device_refusal(kernel, problem_.layout, *device_) != nullptr) continue;
    for (const Dtype dtype : {Dtype::kBf16, Dtype::kFp16}) {
      kernel.launcher->prepare(kernel, first_.packed, dtype, *backend_);
      if (problem_.is_moe()) kernel.launcher->prepare(kernel, down_.packed, dtype, *backend_);
    }
  }
}

void Layer::seek_native_kernels() {
  if (awaits_admission(problem_, *device_)) device_ = backend_->admitted_device();
  if (is_native_only_at_a8(problem_, *device_)) {
    warn_once(fmt::format(
        "MXFP4 layers stay at 16-bit activations, but {} has native kernels for FP8 ones. To allow "
        "those, set the precision to a8: in an engine, with ANYFP4_PRECISION=a8",
        device_->name));
  }
}

Problem Layer::problem(int64_t tokens, int64_t top_k, Dtype dtype) const {
  Problem problem = problem_;
  problem.tokens = tokens;
  problem.top_k = problem.is_moe() ? top_k : 1;
  if (top_k >= 1 && top_k <= kMaxDimension) problem.top_k += problem.shared;
  problem.dtype = dtype;
  return problem;
}

size_t Layer::workspace_bytes(int64_t tokens, int64_t top_k) const {
  const size_t whole = core::workspace_bytes(problem(tokens, top_k, Dtype::kBf16), *device_);
  if (whole <= workspace_limit_) return whole;
  const size_t least = core::workspace_bytes(problem(1, top_k, Dtype::kBf16), *device_);
  require(least <= workspace_limit_, "workspace_limit is {} bytes, but one token needs {}",
          workspace_limit_, least);
  return workspace_limit_;
}

Problem Layer::piece(const Call& call) const {
  const auto of = [&](int64_t tokens) {
    Problem result = problem(tokens, call.routing.top_k, call.dtype);
    if (call.routing.expert_map != nullptr) result.routed_experts = call.routing.expert_map_size;
    result.adapted = call.adapter.any();
    return result;
  };
  validate_batch(of(call.tokens));
  if (workspace_limit_ == SIZE_MAX ||
      workspace_bytes(call.tokens, call.routing.top_k) < workspace_limit_) {
    return of(call.tokens);
  }
  int64_t fits = 1;
  for (int64_t too_many = call.tokens + 1; too_many - fits > 1;) {
    const int64_t middle = std::midpoint(fits, too_many);
    (core::workspace_bytes(of(middle), *device_) <= workspace_limit_ ? fits : too_many) = middle;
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
  // The CPU's kernel needs no fact about the whole layer, and its records are at hand.
  if (!device_->is_gpu() && !problem_.in_place) storage_.check(storage_.records());
}

void Layer::validate_arrays(const Call& call, size_t workspace_bytes) const {
  const bool on_gpu = device_->is_gpu();
  const int64_t element = bytes_of(call.dtype);
  require_array("x", call.x, on_gpu ? 16 : element);
  require_array("out", call.out, element);
  require_stride("x_stride", call.x_stride, inputs());
  require_stride("out_stride", call.out_stride, outputs());
  require_aligned_rows_of_x(call.x_stride, on_gpu);
  require(call.workspace_bytes >= workspace_bytes, "the workspace has {} bytes; this call needs {}",
          call.workspace_bytes, workspace_bytes);
  if (workspace_bytes > 0) require_array("workspace", call.workspace, 16);
  const Extent x(call.x, call.tokens, call.x_stride, inputs(), element);
  const Extent out(call.out, call.tokens, call.out_stride, outputs(), element);
  const Extent workspace(call.workspace, 1, 0, static_cast<int64_t>(workspace_bytes), 1);
  require(!out.overlaps(x), "out must not overlap x");
  require(workspace_bytes == 0 || !(workspace.overlaps(x) || workspace.overlaps(out)),
          "the workspace must not overlap x or out");
  if (call.adapter.any()) validate_adapter(call, std::array{x, out, workspace});
  const Routing& routing = call.routing;
  if (routing.shared_weights != nullptr) {
    require(problem_.shared > 0, "shared_weights is for a layer with a shared expert");
    require(routing.shared_weights_dtype <= Dtype::kFp32,
            "shared_weights must be floating point, not {}", name_of(routing.shared_weights_dtype));
    require_array("shared_weights", routing.shared_weights, bytes_of(routing.shared_weights_dtype));
  }
  if (!problem_.is_moe()) return;

  require(routing.ids_dtype >= Dtype::kInt32, "expert ids must be int32 or int64, not {}",
          name_of(routing.ids_dtype));
  require(routing.weights_dtype <= Dtype::kFp32, "expert weights must be floating point, not {}",
          name_of(routing.weights_dtype));
  require_array("expert_ids", routing.ids, bytes_of(routing.ids_dtype));
  require_array("expert_weights", routing.weights, bytes_of(routing.weights_dtype));
  if (routing.expert_map != nullptr) require_array("expert_map", routing.expert_map, 4);
}

void Layer::validate_adapter(const Call& call, std::span<const Extent> others) const {
  require(problem_.is_moe(), "only an MoE layer takes an addend or an intermediate");
  const int64_t element = bytes_of(call.dtype);
  const auto checked = [&](const char* name, const void* array, int64_t width) {
    if (array != nullptr) require_array(name, array, device_->is_gpu() ? 16 : element);
    const Extent own(array, call.tokens * call.routing.top_k, 0, width, element);
    require(std::ranges::none_of(others, [&](const Extent& other) { return own.overlaps(other); }),
            "{} must not overlap x, out or the workspace", name);
    return own;
  };
  const Extent addend = checked("addend", call.adapter.addend, problem_.first.rows);
  require(
      !checked("intermediate", call.adapter.intermediate, problem_.down.columns).overlaps(addend),
      "intermediate must not overlap addend");
}

RouteStep Layer::checked_route(const Call& call, RouteStep route) const {
  require(problem_.is_moe(), "only an MoE layer takes logits");
  const Routing& routing = call.routing;
  const int64_t experts =
      routing.expert_map != nullptr ? routing.expert_map_size : problem_.experts - problem_.shared;
  require(route.experts == experts, "there are logits for {} experts, but the {} has {}",
          route.experts, routing.expert_map != nullptr ? "expert map" : "layer", experts);
  return checked(route);
}

Plan Layer::plan_for(const Problem& piece, std::string_view kernel) const {
  return kernel.empty() ? remembered_plan(piece, *device_) : select_plan(piece, *device_, kernel);
}

size_t Layer::used_bytes(const Problem& piece, const Plan& plan) const {
  return piece.tokens == 0 ? 0 : plan.kernel().family->used_workspace_bytes(plan, piece, *device_);
}

size_t Layer::workspace_bytes(const Call& call) const {
  const Problem first = piece(call);
  return used_bytes(first, plan_for(first, call.kernel));
}

Work Layer::work_of(const Call& call) const {
  Work work{.backend = backend_,
            .queue = call.queue,
            .problem = problem(call.tokens, call.routing.top_k, call.dtype),
            .first = first_,
            .down = down_,
            .moe = moe_,
            .x = call.x,
            .x_stride = call.x_stride != 0 ? call.x_stride : inputs(),
            .out = call.out,
            .out_stride = call.out_stride != 0 ? call.out_stride : outputs(),
            .routing = call.routing,
            .adapter = call.adapter,
            .workspace = static_cast<uint8_t*>(call.workspace)};
  work.routing.experts = static_cast<int>(problem_.experts);
  work.routing.shared = static_cast<int>(problem_.shared);
  work.routing.top_k += work.routing.shared;
  if (call.weight) work.first.packed = pointing_at(*call.weight, first_.packed);
  if (call.down_weight) work.down.packed = pointing_at(*call.down_weight, down_.packed);
  // A linear GEMM would load its weights early, while the kernel before it may be writing them.
  if (problem_.in_place && !problem_.is_moe()) work.queue.dependent_launch = false;
  return work;
}

void Layer::run(const Call& call) const {
  const Problem first = piece(call);
  run_in_pieces(call, first, plan_for(first, call.kernel));
}

void Layer::run_in_pieces(const Call& call, const Problem& piece, const Plan& plan) const {
  if (call.tokens == 0) return;
  validate_arrays(call, used_bytes(piece, plan));
  validate_weights(call);
  const Launcher* launcher = plan.kernel().launcher;
  if (launcher == nullptr) {
    fail(ANYFP4_DEVICE_ERROR, "this build has no code for {}", plan.kernel().name);
  }
  Work work = work_of(call);
  RouteStep route;
  if (call.route) {
    route = checked_route(call, *call.route);
    if (launcher->takes_logits(work, route)) {
      work.route = &route;
    } else {
      backend_->route(route, call.queue);
    }
  }
  for (int64_t first = 0; first < call.tokens; first += piece.tokens) {
    launcher->run(work.piece(first, piece.tokens), plan);
  }
}

}  // namespace anyfp4::core
