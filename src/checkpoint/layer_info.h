// What is known of a model's layer without reading its weights.
#pragma once

#include <string>

#include "base/json.h"
#include "format/names.h"
#include "format/weight.h"

namespace anyfp4::core {

struct LayerInfo {
  std::string name;
  std::string other_type;  // what the layer is stored as, if that isn't FP4
  WeightShape shape;       // a linear layer, or an expert's up projection
  Precision precision = Precision::kA16;
  bool scales_input = false;  // has a pre_quant_scale

  int64_t experts = 0;  // 0 for a linear layer
  int64_t top_k = 1;
  WeightShape down;
  MoeOptions moe;

  bool is_fp4() const { return other_type.empty(); }
  bool is_moe() const { return experts > 0; }
};

inline Report describe(const LayerInfo& layer) {
  if (!layer.is_fp4()) return {{"name", layer.name}, {"op", "other"}, {"format", layer.other_type}};
  Report report = {{"name", layer.name},
                   {"op", layer.is_moe() ? "moe" : "linear"},
                   {"format", name_of(layer.shape.format)},
                   {"block", layer.shape.block},
                   {"precision", name_of(layer.precision)},
                   {"inputs", layer.shape.columns},
                   {"outputs", layer.is_moe() ? layer.down.rows : layer.shape.rows}};
  if (layer.is_moe()) {
    report.update({{"intermediate", layer.shape.rows},
                   {"experts", layer.experts},
                   {"top_k", layer.top_k},
                   {"activation", name_of(layer.moe.activation.kind)}});
    // Where they aren't the activation's own. No limit at all comes out as null.
    const Activation& activation = layer.moe.activation;
    const Activation usual = Activation::of(activation.kind);
    if (activation.alpha != usual.alpha) report["alpha"] = activation.alpha;
    if (activation.limit != usual.limit) report["limit"] = activation.limit;
    if (activation.beta != usual.beta) report["beta"] = activation.beta;
    if (activation.linear_beta != usual.linear_beta) report["linear_beta"] = activation.linear_beta;
  }
  return report;
}

}  // namespace anyfp4::core
