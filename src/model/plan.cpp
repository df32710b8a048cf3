#include "model/plan.h"

#include <map>

#include "checkpoint/checkpoint.h"
#include "format/names.h"
#include "layer/storage.h"
#include "model/architectures.h"
#include "plan/explain.h"

namespace anyfp4::core {
namespace {

// The largest rank's share. K is dealt out in whole scale blocks, and rows that feed it follow.
LayerInfo shard(LayerInfo layer, int64_t ranks) {
  const auto share = [&](int64_t size, int multiple) {
    return std::min(size, round_up(ceil_div(size, ranks), multiple));
  };
  const auto named = [&](std::initializer_list<const char*> endings) {
    return std::any_of(endings.begin(), endings.end(),
                       [&](const char* ending) { return layer.name.ends_with(ending); });
  };
  WeightShape& shape = layer.shape;
  if (layer.is_moe()) {
    shape.rows = layer.down.columns = share(layer.down.columns, layer.down.block);
  } else if (named({".o_proj", ".out_proj", ".down_proj", ".w2", ".wo_b"})) {
    shape.columns = share(shape.columns, shape.block);
  } else if (named({".gate_proj", ".up_proj", ".w1", ".w3"})) {
    shape.rows = share(shape.rows, shape.block);
  } else if (!named({"_latent_proj", ".q_a_proj", ".kv_a_proj_with_mqa", ".wq_a", ".wkv"})) {
    shape.rows = share(shape.rows, 1);
  }
  return layer;
}

Problem problem_of(const LayerInfo& layer, const Device& device) {
  Problem problem{.first = layer.shape,
                  .down = layer.down,
                  .experts = layer.experts,
                  .scales_input = layer.scales_input,
                  .precision = layer.precision,
                  .top_k = layer.top_k};
  if (layer.is_moe() && layer.moe.activation.gated()) problem.first.rows *= 2;
  problem.layout = default_layout(problem, device);
  return problem;
}

// Weight-only checkpoints never get a kernel of fewer bits unless their user knows to ask.
void suggest_a8(Problem problem, const Device& device, Report& notes) {
  constexpr double kWorthAsking = 1.25;
  const double us = plan_after_tune(problem, device).estimated_us;
  problem.precision = Precision::kA8;
  problem.layout = default_layout(problem, device);
  const Plan plan = plan_after_tune(problem, device);
  if (plan.estimated_us * kWorthAsking >= us) return;
  notes.push_back(fmt::format(
      "`--precision a8` is estimated to be faster at {} tokens, on {}{}, and costs some accuracy",
      problem.tokens, plan.kernel().name,
      awaits_admission(problem, device) ? " after `anyfp4 tune`" : ""));
}

struct Group {
  LayerInfo layer;
  int64_t count = 0;
};

std::vector<Group> group_alike(const std::vector<LayerInfo>& layers) {
  std::vector<Group> groups;
  std::map<std::string, size_t> known;
  for (LayerInfo layer : layers) {
    layer.name = without_numbers(layer.name);
    const auto [entry, added] = known.try_emplace(dump(describe(layer)), groups.size());
    if (added) groups.push_back({layer});
    ++groups[entry->second].count;
  }
  return groups;
}

}  // namespace

Report plan_model(const std::filesystem::path& folder, const Device& device,
                  const ModelPlanOptions& options) {
  require(options.tensor_parallel >= 1 && options.tensor_parallel <= kMaxDimension,
          "tensor parallelism must be at least 1, not {}", options.tensor_parallel);
  const Config config(folder);
  const Quantization quantization = read_quantization(config);
  const bool from_tensors = Tensors::any_in(folder);
  const std::vector<LayerInfo> layers =
      from_tensors ? Checkpoint(folder).layers() : layers_from_config(config, quantization);

  Report planned = Report::array();
  Report others = Report::array();
  int64_t total_bytes = 0;
  size_t workspace_bytes = 0;
  for (const auto& [whole, count] : group_alike(layers)) {
    LayerInfo layer = whole.is_fp4() ? shard(whole, options.tensor_parallel) : whole;
    layer.precision = options.precision.value_or(layer.precision);
    Report entry = describe(layer);
    entry["count"] = count;
    if (!layer.is_fp4()) {
      others.push_back(entry);
      continue;
    }
    Problem problem = problem_of(layer, device);
    int64_t bytes =
        packed_bytes(problem.layout, problem.first, std::max<int64_t>(layer.experts, 1));
    if (layer.is_moe()) bytes += packed_bytes(problem.layout, problem.down, layer.experts);
    entry["packed_bytes"] = bytes;
    require(bytes <= (INT64_MAX - total_bytes) / count, "{}: the model is too large",
            folder.string());
    total_bytes += bytes * count;
    for (const int64_t tokens : options.tokens) {
      problem.tokens = tokens;
      Report& plan = entry["plans"].emplace_back(explain(problem, device));
      if (!options.precision && layer.precision == Precision::kA16) {
        suggest_a8(problem, device, plan["notes"]);
      }
      workspace_bytes = std::max(workspace_bytes, core::workspace_bytes(problem, device));
    }
    planned.push_back(entry);
  }
  return {{"dialect", quantization.dialect},
          {"source", from_tensors ? "tensors" : "config"},
          {"device", device.name},
          {"capability", device.capability},
          {"image", device.image},
          {"tensor_parallel", options.tensor_parallel},
          {"packed_bytes", total_bytes},
          {"workspace_bytes", workspace_bytes},
          {"layers", planned},
          {"not_fp4", others}};
}

}  // namespace anyfp4::core
