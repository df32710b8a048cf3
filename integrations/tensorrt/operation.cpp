#include "operation.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "base/environment.h"
#include "base/error.h"
#include "base/math.h"

namespace anyfp4::tensorrt {
namespace {

using core::require;

// An engine's workspace is fixed when it is built. With this as its limit, a layer that needs more
// by the time it runs goes in pieces.
constexpr const char* kReserved = "workspace_bytes";

// An engine keeps each attribute under this prefix. Edge-LLM's own plugin then refuses it, where it
// would otherwise run in a workspace that was sized for ours. The first release prefixed only one.
constexpr std::string_view kPrefix = "anyfp4_";

Attributes without_prefixes(const Attributes& stored) {
  Attributes result;
  for (const auto& [key, value] : stored) {
    result[key.substr(key.starts_with(kPrefix) ? kPrefix.size() : 0)] = value;
  }
  return result;
}

Layer make_layer(const Attributes& attributes, const InPlaceShape& shape, const MoeOptions& moe) {
  LayerOptions options;
  const std::string asked = core::environment("ANYFP4_PRECISION");
  options.precision =
      (asked.empty() ? std::get<std::string>(attributes.at("precision")) : asked).c_str();
  if (attributes.contains(kReserved)) {
    options.workspace_limit = std::max<int64_t>(integer(attributes, kReserved), 1);  // 0 is none
  }
  return Layer::in_place(shape, moe, options);
}

}  // namespace

std::shared_ptr<const Operation> OperationKind::create(const Attributes& attributes,
                                                       bool from_engine) const {
  const Attributes given = from_engine ? without_prefixes(attributes) : attributes;
  require(!from_engine || given.contains(kReserved),
          "the engine was built with another plugin of this name, and so with too little "
          "workspace: build it again with anyfp4's");
  Attributes complete = defaults;
  if (from_engine) complete[kReserved] = int64_t{0};
  for (const auto& [key, value] : given) {
    require(complete.contains(key), "there is no attribute '{}'", key);
    constexpr std::array kKinds = {"an integer", "a float", "a string"};
    Value& own = complete[key];
    require(own.index() == value.index(), "attribute '{}' must be {}", key, kKinds.at(own.index()));
    own = value;
  }
  const int64_t io_dtype = integer(complete, "io_dtype");
  require(io_dtype == 0 || io_dtype == 1, "io_dtype must be 0 (BF16) or 1 (FP16), not {}",
          io_dtype);
  return make(complete);
}

Operation::Operation(Attributes attributes, const InPlaceShape& shape, const MoeOptions& moe,
                     int64_t top_k)
    : attributes_(std::move(attributes)),
      top_k_(top_k),
      layer_(make_layer(attributes_, shape, moe)) {}

Attributes Operation::stored(int64_t most_tokens) const {
  Attributes own = attributes_;
  own["precision"] = layer_.info().precision;
  own.try_emplace(kReserved, static_cast<int64_t>(layer_.workspace_bytes(most_tokens, top_k_)));
  Attributes result;
  for (const auto& [key, value] : own) result[std::string(kPrefix) + key] = value;
  return result;
}

Type Operation::activations() const {
  return integer(attributes_, "io_dtype") == 0 ? Type::kBf16 : Type::kHalf;
}

void Operation::add_weight(const std::string& prefix, const Shape& leading, int64_t rows,
                           int64_t columns) {
  const auto after_leading = [&](const Shape& rest) {
    Shape shape = leading;
    std::copy(rest.begin(), rest.end(), std::back_inserter(shape));
    return shape;
  };
  add_input({prefix + "qweights", Type::kInt8, after_leading({rows, columns / 2})});
  add_input({prefix + "blocks_scale", Type::kInt8,
             after_leading({core::ceil_div(rows, 128), columns / 64, 32, 4, 4})});
  add_input({prefix + "alpha", Type::kFloat, leading.empty() ? Shape{1} : leading});
}

InPlaceWeight Operation::weight_at(const void* const* inputs) {
  InPlaceWeight weight;
  weight.codes = inputs[0];
  weight.scales = inputs[1];
  weight.global_scale = static_cast<const float*>(inputs[2]);
  return weight;
}

void Operation::require_inputs(size_t count) const {
  require(count == inputs_.size(), "it takes {} inputs, from {} to {}, but has {}", inputs_.size(),
          inputs_.front().name, inputs_.back().name, count);
}

int64_t Operation::tokens_of(const std::vector<Shape>& shapes) const {
  require_inputs(shapes.size());
  const auto rows_of = [](const Shape& shape) {
    return std::accumulate(shape.begin(), shape.end() - (shape.empty() ? 0 : 1), int64_t{1},
                           std::multiplies());
  };
  const int64_t tokens = rows_of(shapes[x()]);
  for (size_t i = 0; i < shapes.size(); ++i) {
    Shape wanted = inputs_[i].shape;
    Shape found = shapes[i];
    if (wanted.front() == kTokens) {
      wanted.front() = tokens;
      if (found.size() > 2) found = {rows_of(found), found.back()};
    }
    require(found == wanted, "{} is {}, but the attributes make it {}", inputs_[i].name, shapes[i],
            wanted);
  }
  return tokens;
}

Call Operation::call_of(int64_t tokens, const Buffers& buffers) const {
  Call call;
  call.tokens = tokens;
  call.top_k = top_k_;
  call.dtype = activations() == Type::kBf16 ? ANYFP4_BF16 : ANYFP4_FP16;
  call.x = buffers.inputs[x()];
  call.out = buffers.out;
  call.workspace = buffers.workspace;
  call.workspace_bytes = layer_.workspace_bytes(tokens, top_k_);
  call.stream = buffers.stream;
  return call;
}

}  // namespace anyfp4::tensorrt
