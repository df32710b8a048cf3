#include "harness/trial.h"

#include <algorithm>
#include <numeric>

#include "format/numbers.h"
#include "harness/timing.h"

namespace anyfp4::core {
namespace {

template <typename T>
std::vector<T> take_rows(const std::vector<T>& values, int64_t width,
                         std::span<const int64_t> rows) {
  std::vector<T> taken;
  for (const int64_t row : rows) {
    taken.insert(taken.end(), values.begin() + row * width, values.begin() + (row + 1) * width);
  }
  return taken;
}

}  // namespace

Inputs random_inputs(Synthetic& random, const LayerSpec& spec, int64_t tokens, int64_t top_k,
                     Dtype dtype, Spread spread) {
  validate_batch({.tokens = tokens, .top_k = top_k});
  Inputs inputs{
      .tokens = tokens, .dtype = dtype, .x = random.gaussian(tokens * spec.inputs(), dtype)};
  if (spec.down) {
    inputs.top_k = top_k;
    const int64_t experts = std::ssize(spec.down->experts);
    inputs.ids = random.expert_ids(tokens, top_k, experts, spread);
    inputs.weights = random.expert_weights(tokens, top_k);
    if (spread == Spread::kShard) {
      inputs.expert_map.assign(kShards * experts, -1);
      std::iota(inputs.expert_map.begin(), inputs.expert_map.begin() + experts, 0);
    }
  }
  return inputs;
}

Memory upload(const Backend& backend, std::span<const float> values, Dtype dtype) {
  std::vector<uint8_t> bytes(values.size() * bytes_of(dtype));
  for (int64_t i = 0; i < std::ssize(values); ++i) store_float(bytes.data(), dtype, i, values[i]);
  return upload_bytes<uint8_t>(backend, bytes);
}

Memory upload(const Backend& backend, std::span<const int64_t> values, Dtype dtype) {
  if (dtype == Dtype::kInt64) return upload_bytes(backend, values);
  return upload_bytes<int32_t>(backend, std::vector<int32_t>(values.begin(), values.end()));
}

Trial::Trial(const Layer& layer, const Inputs& inputs) : layer_(&layer) {
  const Backend& backend = layer.backend();
  const auto keep = [&](Memory memory) { return arrays_.emplace_back(std::move(memory)).get(); };
  call_.tokens = inputs.tokens;
  call_.dtype = inputs.dtype;
  call_.x = keep(upload(backend, inputs.x, inputs.dtype));
  call_.workspace_bytes = layer.workspace_bytes(inputs.tokens, inputs.top_k);
  call_.workspace = keep(backend.allocate(call_.workspace_bytes));
  call_.out = keep(backend.allocate(call_.tokens * row_bytes()));
  poison();
  if (inputs.ids.empty()) return;

  Routing& routing = call_.routing;
  routing = {.ids = keep(upload(backend, inputs.ids, inputs.ids_dtype)),
             .weights = keep(upload(backend, inputs.weights, inputs.weights_dtype)),
             .expert_map_size = std::ssize(inputs.expert_map),
             .ids_dtype = inputs.ids_dtype,
             .weights_dtype = inputs.weights_dtype,
             .top_k = static_cast<int>(inputs.top_k)};
  if (!inputs.shared_weights.empty()) {
    routing.shared_weights = keep(upload(backend, inputs.shared_weights, inputs.weights_dtype));
    routing.shared_weights_dtype = inputs.weights_dtype;
  }
  if (!inputs.expert_map.empty()) {
    routing.expert_map =
        reinterpret_cast<const int32_t*>(keep(upload_bytes<int32_t>(backend, inputs.expert_map)));
  }
}

void Trial::poison() const {
  layer_->backend().fill(call_.workspace, 0xFF, call_.workspace_bytes);
  layer_->backend().fill(call_.out, 0xFF, call_.tokens * row_bytes());
}

std::vector<float> Trial::output(std::span<const int64_t> tokens) const {
  synchronize(layer_->backend());
  const int64_t width = layer_->outputs();
  const auto* out = static_cast<const uint8_t*>(call_.out);
  std::vector<uint8_t> bytes(tokens.size() * row_bytes());
  // One copy for each run of consecutive tokens.
  for (size_t first = 0, end = 1; first < tokens.size(); first = end++) {
    while (end < tokens.size() && tokens[end] == tokens[end - 1] + 1) ++end;
    layer_->backend().copy(&bytes[first * row_bytes()], out + tokens[first] * row_bytes(),
                           (end - first) * row_bytes());
  }
  std::vector<float> values(tokens.size() * width);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = load_float(bytes.data(), call_.dtype, i);
  }
  return values;
}

std::vector<float> Trial::output() const {
  return output(sample_tokens(call_.tokens, call_.tokens));
}

std::vector<int64_t> sample_tokens(int64_t tokens, int64_t most) {
  std::vector<int64_t> sample(std::min(tokens, most));
  for (int64_t i = 1; i < std::ssize(sample); ++i) {
    sample[i] = i * (tokens - 1) / (std::ssize(sample) - 1);
  }
  return sample;
}

Expected expected_output(const LayerSpec& spec, const Inputs& inputs,
                         std::span<const int64_t> tokens, Arithmetic arithmetic) {
  const std::vector<float> x = take_rows(inputs.x, spec.inputs(), tokens);
  if (!spec.down) return reference_linear(spec, inputs.dtype, arithmetic, x);
  std::vector<int64_t> experts = take_rows(inputs.ids, inputs.top_k, tokens);
  if (!inputs.expert_map.empty()) {
    for (int64_t& id : experts) {
      id = id >= 0 && id < std::ssize(inputs.expert_map) ? inputs.expert_map[id] : -1;
    }
  }
  return reference_moe(
      spec, inputs.dtype, arithmetic, x, experts, take_rows(inputs.weights, inputs.top_k, tokens),
      take_rows(inputs.shared_weights, inputs.shared_weights.empty() ? 0 : 1, tokens));
}

const Expected& Reference::at(Arithmetic arithmetic) {
  if (!known_.contains(arithmetic)) {
    known_[arithmetic] = expected_output(*spec_, *inputs_, sample_, arithmetic);
  }
  return known_[arithmetic];
}

double relative_error(const Expected& expected, std::span<const float> actual) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    error += std::pow(actual[i] - expected.value[i], 2);
    size += std::pow(expected.value[i], 2);
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

Comparison compare(const Expected& expected, std::span<const float> actual) {
  require(actual.size() == expected.value.size(), "{} outputs were compared with {}", actual.size(),
          expected.value.size());
  Comparison result;
  for (size_t i = 0; i < actual.size(); ++i) {
    double share = std::abs(actual[i] - expected.value[i]) / expected.tolerance[i];
    if (std::isnan(share)) share = INFINITY;
    if (share > 1) ++result.wrong;
    if (share > result.worst) {
      result.worst = share;
      result.worst_element = fmt::format("element {} is {}, and should be {} +- {:.3g}", i,
                                         actual[i], expected.value[i], expected.tolerance[i]);
    }
  }
  return result;
}

}  // namespace anyfp4::core
