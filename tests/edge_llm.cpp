#include "edge_llm.h"

#include <gtest/gtest.h>

#include <numeric>

#include "format/names.h"
#include "format/numbers.h"
#include "harness/timing.h"

namespace anyfp4::core {
namespace {

using tensorrt::Shape;

// The `count` best, and the lower index first in a tie.
std::vector<int64_t> best(const std::vector<double>& values, int64_t count) {
  std::vector<int64_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](auto a, auto b) { return values[a] > values[b]; });
  order.resize(count);
  return order;
}

}  // namespace

Node::Node(tensorrt::Attributes attributes, bool for_sm120) : attributes_(std::move(attributes)) {
  const int64_t type = number("activation_type");
  spec_ = exportable(random_, number("hidden_size", number("in_features")),
                     number("moe_inter_size", number("out_features")), number("num_experts"),
                     type == 4   ? ActivationKind::kRelu2
                     : type == 5 ? ActivationKind::kGeglu
                                 : ActivationKind::kSwiglu);
  spec_.precision = spec_.down ? Precision::kA4 : Precision::kA16;
  if (attributes_.contains("precision")) {
    spec_.precision =
        parse<Precision>("precision", std::get<std::string>(attributes_["precision"]));
  }
  exported_.emplace(spec_, *backend_, for_sm120);
  router_vector_ = random_.expert_weights(number("num_experts"), 1);
}

int64_t Node::number(const char* name, int64_t otherwise) const {
  return attributes_.contains(name) ? tensorrt::integer(attributes_, name) : otherwise;
}

std::vector<Shape> Node::shapes(const Shape& tokens) const {
  const auto [format, block, rows, columns] = fused_shape(spec_.parts);
  Shape x = tokens;
  x.push_back(columns);
  if (!spec_.down)
    return {x, {rows, columns / 2}, {ceil_div(rows, 128), columns / 64, 32, 4, 4}, {1}};
  const int64_t e = number("num_experts");
  const int64_t width = number("moe_inter_size");
  return {{std::accumulate(tokens.begin(), tokens.end(), int64_t{1}, std::multiplies()), e},
          x,
          {e, rows, columns / 2},
          {e, ceil_div(rows, 128), columns / 64, 32, 4, 4},
          {e},
          {e, columns, width / 2},
          {e, ceil_div(columns, 128), width / 64, 32, 4, 4},
          {e},
          {e},
          {e},
          {e}};
}

void Node::choose_experts(std::span<const float> logits, Inputs& inputs) const {
  const int64_t mode = number("routing_mode");
  std::vector<double> scores;
  std::vector<double> ranks;
  for (size_t e = 0; e < logits.size(); ++e) {
    const double z = double{logits[e]} + (mode == 0 ? router_vector_[e] : 0);
    scores.push_back(mode == 1 ? 1 / (1 + std::exp(-z)) : std::exp(z));
    ranks.push_back(scores.back() + (mode == 1 ? router_vector_[e] : 0));
  }
  double scale = 1;
  if (mode == 1) {
    const int64_t size = std::ssize(ranks) / number("n_group", 1);
    std::vector<double> groups;
    for (auto first = ranks.begin(); first != ranks.end(); first += size) {
      const std::vector<int64_t> two = best({first, first + size}, 2);
      groups.push_back(first[two[0]] + first[two[1]]);
    }
    for (const int64_t group : best(groups, number("topk_group", 1))) {
      for (int64_t e = group * size; e < (group + 1) * size; ++e) ranks[e] += 1000;
    }
    scale = std::get<float>(attributes_.at("routed_scaling_factor"));
  }
  const std::vector<int64_t> chosen = best(ranks, inputs.top_k);
  double total = 0;
  for (const int64_t e : chosen) total += scores[e];
  if (mode == 1 && number("norm_topk_prob", 1) == 0) total = 1;
  for (const int64_t e : chosen) {
    inputs.ids.push_back(e);
    inputs.weights.push_back(
        static_cast<float>(scores[e] / total * (mode == 2 ? router_vector_[e] : scale)));
  }
}

void Node::expect_reference(int64_t tokens, size_t workspace_bytes,
                            const std::function<void(const tensorrt::Buffers&)>& run) {
  SCOPED_TRACE(fmt::format("{} tokens", tokens));
  const Dtype dtype = number("io_dtype", 1) == 1 ? Dtype::kFp16 : Dtype::kBf16;
  const int64_t experts = number("num_experts");
  Inputs inputs{.tokens = tokens,
                .dtype = dtype,
                .x = random_.gaussian(tokens * spec_.inputs(), dtype),
                .top_k = number("top_k", 1)};
  const std::vector<float> logits = random_.gaussian(tokens * experts);
  for (int64_t token = 0; experts > 0 && token < tokens; ++token) {
    choose_experts(std::span(logits).subspan(token * experts, experts), inputs);
  }

  std::vector<Memory> arrays;
  std::vector<const void*> pointers;
  const auto add = [&](const std::vector<float>& values, Dtype type) {
    pointers.push_back(arrays.emplace_back(upload(*backend_, values, type)).get());
  };
  if (experts > 0) add(logits, Dtype::kFp32);
  add(inputs.x, dtype);
  Call lent;
  exported_->lend_to(lent);
  for (const std::optional<InPlaceWeight>& own : {lent.weight, lent.down_weight}) {
    if (own) pointers.insert(pointers.end(), {own->codes, own->scales, own->global_scale});
  }
  if (experts > 0) {
    for (int i = 0; i < 2; ++i) add(std::vector<float>(experts, 0.01F), Dtype::kFp32);
    add(router_vector_, Dtype::kFp32);
  }
  // Output, workspace, and bytes that must stay as they are.
  constexpr size_t kGuardBytes = 4096;
  const size_t out_bytes = round_up(tokens * spec_.outputs() * 2, 256);
  const Memory memory = backend_->allocate(out_bytes + workspace_bytes + kGuardBytes);
  backend_->fill(memory.get(), 0xFF, out_bytes + workspace_bytes + kGuardBytes);
  run({pointers.data(), memory.get(), memory.get() + out_bytes, nullptr});
  synchronize(*backend_);

  std::vector<uint8_t> bytes(kGuardBytes);
  backend_->copy(bytes.data(), memory.get() + out_bytes + workspace_bytes, kGuardBytes);
  EXPECT_EQ(bytes, std::vector<uint8_t>(kGuardBytes, 0xFF));
  bytes.resize(out_bytes);
  backend_->copy(bytes.data(), memory.get(), out_bytes);
  Reference reference(spec_, inputs, 48);
  std::vector<float> actual;
  for (const int64_t token : reference.sample()) {
    for (int64_t i = 0; i < spec_.outputs(); ++i) {
      actual.push_back(load_float(bytes.data(), dtype, token * spec_.outputs() + i));
    }
  }
  const Layer like(exported_->spec(), *backend_);
  const Plan plan = select_plan(like.problem(tokens, inputs.top_k, dtype), like.device());
  const Comparison result = compare(reference.at(plan.arithmetic), actual);
  EXPECT_EQ(result.wrong, 0) << result.worst_element;
}

}  // namespace anyfp4::core
