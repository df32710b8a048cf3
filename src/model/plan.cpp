#include "model/plan.h"

#include <map>

#include "checkpoint/checkpoint.h"
#include "format/names.h"
#include "layer/storage.h"
#include "model/architectures.h"
#include "model/footprint.h"
#include "plan/explain.h"

namespace anyfp4::core {
namespace {

// The largest rank's share. K is dealt out in whole scale blocks, and rows that feed it follow.
LayerInfo shard(LayerInfo layer, Ranks ranks) {
  const int64_t slices = layer.is_moe() ? ranks.expert_slices() : ranks.tensor;
  const auto share = [&](int64_t size, int multiple) {
    return std::min(size, round_up(ceil_div(size, slices), multiple));
  };
  const auto named = [&](std::initializer_list<const char*> endings) {
    return std::any_of(endings.begin(), endings.end(),
                       [&](const char* ending) { return layer.name.ends_with(ending); });
  };
  WeightShape& shape = layer.shape;
  if (layer.is_moe()) {
    require(ranks.expert <= layer.experts, "{} experts can't be dealt among {} ranks",
            layer.experts, ranks.expert);
    layer.experts = ceil_div(layer.experts, ranks.expert);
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
  std::vector<std::string> names;
};

std::vector<Group> group_alike(const std::vector<LayerInfo>& layers) {
  std::vector<Group> groups;
  std::map<std::string, size_t> known;
  for (LayerInfo layer : layers) {
    std::string name = std::exchange(layer.name, without_numbers(layer.name));
    const auto [entry, added] = known.try_emplace(dump(describe(layer)), groups.size());
    if (added) groups.push_back({layer});
    groups[entry->second].names.push_back(std::move(name));
  }
  return groups;
}

Ranks checked_ranks(const ModelPlanOptions& options) {
  const Ranks ranks{options.tensor_parallel, options.expert_parallel};
  for (const auto& [kind, count] : {std::pair{"tensor", ranks.tensor}, {"expert", ranks.expert}}) {
    require(count >= 1 && count <= kMaxDimension, "{} parallelism must be at least 1, not {}", kind,
            count);
  }
  require(ranks.count() % std::min(ranks.tensor, ranks.expert) == 0,
          "of {} tensor-parallel and {} expert-parallel ranks, one must divide the other",
          ranks.tensor, ranks.expert);
  return ranks;
}

Outline outline_from_tensors(const std::filesystem::path& folder) {
  const Checkpoint checkpoint(folder);
  Outline outline{.layers = checkpoint.layers()};
  for (const Tensor* tensor : checkpoint.other_tensors()) {
    outline.others.push_back({parent_of(tensor->name), tensor->bytes, tensor->shape.size() >= 2});
  }
  return outline;
}

int64_t packed_bytes_of(const Problem& problem) {
  const int64_t first =
      packed_bytes(problem.layout, problem.first, std::max<int64_t>(problem.experts, 1));
  return first +
         (problem.is_moe() ? packed_bytes(problem.layout, problem.down, problem.experts) : 0);
}

}  // namespace

Report plan_model(const std::filesystem::path& folder, const Device& device,
                  const ModelPlanOptions& options) {
  const Ranks ranks = checked_ranks(options);
  const Config config(folder);
  const Quantization quantization = read_quantization(config);
  const bool from_tensors = Tensors::any_in(folder);
  const Outline outline =
      from_tensors ? outline_from_tensors(folder) : outline_from_config(config, quantization);
  require(ranks.expert == 1 || std::ranges::any_of(outline.layers, &LayerInfo::is_moe),
          "expert parallelism needs a model with FP4 experts");

  Footprint memory(config, ranks);
  for (const auto& other : outline.others)
    memory.add_other(other.module, other.bytes, other.matrix);
  Report planned = Report::array();
  Report others = Report::array();
  size_t workspace_bytes = 0;
  for (const auto& [whole, names] : group_alike(outline.layers)) {
    LayerInfo layer = whole.is_fp4() ? shard(whole, ranks) : whole;
    layer.precision = options.precision.value_or(layer.precision);
    Report entry = describe(layer);
    entry["count"] = names.size();
    if (!layer.is_fp4()) {
      others.push_back(entry);
      continue;
    }
    Problem problem = problem_of(layer, device);
    if (ranks.expert > 1) problem.routed_experts = whole.experts;
    const int64_t bytes = packed_bytes_of(problem);
    entry["packed_bytes"] = bytes;
    for (const std::string& name : names) memory.add_fp4(name, bytes);
    for (const int64_t tokens : options.tokens) {
      problem.tokens = tokens;
      Report& plan = entry["plans"].emplace_back(explain(problem, device));
      if (device.is_gpu()) plan["estimated_us"] = plan_after_tune(problem, device).estimated_us;
      if (!options.precision && layer.precision == Precision::kA16) {
        suggest_a8(problem, device, plan["notes"]);
      }
      workspace_bytes = std::max(workspace_bytes, core::workspace_bytes(problem, device));
    }
    planned.push_back(entry);
  }
  const Report held =
      memory.report(device, static_cast<int64_t>(workspace_bytes), outline.counts_all);
  return {{"dialect", quantization.dialect},
          {"source", from_tensors ? "tensors" : "config"},
          {"device", device.name},
          {"capability", device.capability},
          {"image", device.image},
          {"tensor_parallel", ranks.tensor},
          {"expert_parallel", ranks.expert},
          {"packed_bytes", held["fp4_bytes"]},
          {"workspace_bytes", workspace_bytes},
          {"memory", held},
          {"layers", planned},
          {"not_fp4", others}};
}

}  // namespace anyfp4::core
