#include "layer/router.h"

#include <cmath>

#include "format/names.h"
#include "layer/arrays.h"
#include "layer/backend.h"

namespace anyfp4::core {
namespace {

void validate(const RouteStep& step) {
  require_shape_of_logits(step.tokens, step.experts);
  require(step.groups >= 1 && step.experts % step.groups == 0,
          "{} experts can't be split into {} equal groups", step.experts, step.groups);
  require(step.top_groups >= 1 && step.top_groups <= step.groups,
          "top_groups must be 1 to {}, not {}", step.groups, step.top_groups);
  const int candidates = step.experts / step.groups * step.top_groups;
  require(step.top_k >= 1 && step.top_k <= candidates,
          "top_k must be 1 to the {} experts that can be chosen, not {}", candidates, step.top_k);
  require(step.dtype <= Dtype::kFp32, "logits must be floating point, not {}", name_of(step.dtype));
  require(std::isfinite(step.scale), "scale must be finite, not {}", step.scale);
  require_stride("logits_stride", step.stride, step.experts);
  if (step.tokens == 0) return;

  require_array("logits", step.logits, bytes_of(step.dtype));
  require_array("expert_ids", step.ids, 4);
  require_array("expert_weights", step.weights, 4);
  if (step.logit_bias != nullptr) require_array("logit_bias", step.logit_bias, 4);
  if (step.correction_bias != nullptr) require_array("correction_bias", step.correction_bias, 4);
  if (step.expert_scale != nullptr) require_array("expert_scale", step.expert_scale, 4);
  const Extent logits(step.logits, step.tokens, step.stride, step.experts, bytes_of(step.dtype));
  const Extent ids(step.ids, step.tokens, 0, step.top_k, 4);
  const Extent weights(step.weights, step.tokens, 0, step.top_k, 4);
  require(!ids.overlaps(weights) && !ids.overlaps(logits) && !weights.overlaps(logits),
          "logits, expert_ids and expert_weights must not overlap");
  const Extent padding(step.padding, 1, 0, step.tokens, 1);
  require(!padding.overlaps(ids) && !padding.overlaps(weights),
          "padding must not overlap expert_ids or expert_weights");
}

}  // namespace

RouteStep checked(RouteStep step) {
  validate(step);
  if (step.stride == 0) step.stride = step.experts;
  return step;
}

void route(const RouteStep& step, const Backend& backend, const Queue& queue) {
  const RouteStep own = checked(step);
  if (own.tokens > 0) backend.route(own, queue);
}

}  // namespace anyfp4::core
