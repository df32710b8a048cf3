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

Exported::Exported(const Backend& backend, std::span<const Weight> parts) {
  const auto [format, block, rows, columns] = fused_shape(parts);
  const int64_t experts = std::ssize(parts.back().experts);
  const int64_t row_tiles = ceil_div(rows, 128);
  std::vector<uint8_t> codes;
  codes.reserve(experts * rows * columns / 2);
  // What pads the last tile must not matter, so it is NaN.
  std::vector<uint8_t> scales(experts * row_tiles * (columns / 64) * 512, 0x7F);
  std::vector<float> alpha;
  for (int64_t e = 0; e < experts; ++e) {
    alpha.push_back(parts.back().experts[e].global_scale);
    for (int64_t r = 0; r < rows; ++r) {
      const Matrix& matrix = (r % 128 < 64 ? parts.back() : parts.front()).experts[e];
      const int64_t source = parts.size() == 2 ? r / 128 * 64 + r % 64 : r;
      const uint8_t* row = &matrix.codes.at(source, 0);
      codes.insert(codes.end(), row, row + columns / 2);
      for (int64_t c = 0; c < columns / block; ++c) {
        const int64_t tile = (e * row_tiles + r / 128) * (columns / 64) + c / 4;
        scales[((tile * 32 + r % 32) * 4 + r % 128 / 32) * 4 + c % 4] = matrix.scales.at(source, c);
      }
    }
  }
  codes_ = upload_bytes<uint8_t>(backend, codes);
  scales_ = upload_bytes<uint8_t>(backend, scales);
  alpha_ = upload(backend, alpha, Dtype::kFp32);
}

InPlaceWeight Exported::weight() const {
  return {codes_.get(), scales_.get(), reinterpret_cast<const float*>(alpha_.get())};
}

LayerSpec exportable(Synthetic& random, int64_t inputs, int64_t outputs, int64_t experts,
                     ActivationKind activation) {
  const WeightShape shape{Format::kNvfp4, 16, outputs, inputs};
  if (experts == 0) return random.linear(shape);
  LayerSpec spec = random.moe(shape, experts, activation);
  for (int64_t e = 0; e < experts; ++e) {
    spec.parts.front().experts[e].global_scale = spec.parts.back().experts[e].global_scale;
  }
  return spec;
}

InPlaceSpec in_place_spec(const LayerSpec& spec) {
  return {.inputs = spec.inputs(),
          .outputs = spec.parts.front().shape.rows,
          .experts = spec.down ? std::ssize(spec.down->experts) : 0,
          .moe = spec.moe,
          .precision = spec.precision};
}

Node::Node(tensorrt::Attributes attributes) : attributes_(std::move(attributes)) {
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
  exported_.emplace_back(*backend_, spec_.parts);
  if (spec_.down) exported_.emplace_back(*backend_, std::span(&*spec_.down, 1));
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
  for (const Exported& own : exported_) {
    const auto [codes, scales, alpha] = own.weight();
    pointers.insert(pointers.end(), {codes, scales, alpha});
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
  const Layer like(in_place_spec(spec_), *backend_);
  const Plan plan = select_plan(like.problem(tokens, inputs.top_k, dtype), like.device());
  const Comparison result = compare(reference.at(plan.arithmetic), actual);
  EXPECT_EQ(result.wrong, 0) << result.worst_element;
}

}  // namespace anyfp4::core
