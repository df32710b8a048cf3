#include "harness/synthetic.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "format/numbers.h"

namespace anyfp4::core {

// Bytes in offset .. offset + mask.
uint8_t* Synthetic::random_bytes(int64_t count, uint8_t mask, uint8_t offset) {
  constexpr uint64_t kEachByte = 0x0101010101010101;
  std::vector<uint8_t> bytes(round_up(count, 8));
  for (size_t i = 0; i < bytes.size(); i += 8) {
    const uint64_t word = (random_() & mask * kEachByte) + offset * kEachByte;
    std::memcpy(&bytes[i], &word, sizeof(word));
  }
  return keep(std::move(bytes));
}

Weight Synthetic::weight(const WeightShape& shape, int64_t experts, bool bias) {
  validate(shape, "weight");
  // Experts are overlapping windows on one run of random bytes: all different, and quick to make
  // even for a layer of many gigabytes.
  constexpr int64_t kWindowStep = 52;
  const int64_t code_columns = shape.columns / 2;
  const int64_t scale_columns = shape.columns / shape.block;
  const bool nvfp4 = shape.format == Format::kNvfp4;
  const uint8_t* codes = random_bytes(shape.rows * code_columns + experts * kWindowStep, 255, 0);
  // Either way the scales lie between 1/4 and 4.
  const uint8_t* scales = random_bytes(shape.rows * scale_columns + experts * kWindowStep,
                                       nvfp4 ? 31 : 3, nvfp4 ? 0x28 : 125);
  std::uniform_real_distribution<float> spread(0.15F, 0.3F);

  Weight result{.shape = shape};
  for (int64_t expert = 0; expert < experts; ++expert) {
    result.experts.push_back(
        {.name = fmt::format("weight {}", expert),
         .codes = {codes + expert * kWindowStep, code_columns},
         .scales = {scales + expert * kWindowStep, scale_columns},
         .global_scale = spread(random_) / std::sqrt(static_cast<float>(shape.columns)),
         .bias = bias ? gaussian(shape.rows) : std::vector<float>{}});
  }
  return result;
}

LayerSpec Synthetic::linear(const WeightShape& shape, bool bias) {
  return {.parts = {weight(shape, 1, bias)}};
}

LayerSpec Synthetic::moe(const WeightShape& up, int64_t experts, ActivationKind activation,
                         bool bias) {
  LayerSpec spec{.moe = {.activation = Activation::of(activation)}};
  if (spec.moe.activation.gated()) spec.parts.push_back(weight(up, experts, bias));
  spec.parts.push_back(weight(up, experts, bias));
  spec.down = weight({up.format, up.block, up.columns, up.rows}, experts, bias);
  return spec;
}

void Synthetic::add_shared(LayerSpec& moe, int64_t width) {
  WeightShape up = moe.parts.front().shape;
  up.rows = width;
  const bool bias = !moe.parts.front().experts.front().bias.empty();
  const LayerSpec one = this->moe(up, 1, moe.moe.activation.kind, bias);
  moe.shared = one.parts;
  moe.shared.push_back(one.down.value());
}

std::vector<float> Synthetic::gaussian(int64_t count, Dtype dtype) {
  // Long arrays are random draws from a pool, which is several times quicker.
  constexpr int64_t kPool = 1 << 16;
  std::vector<float> pool(std::min(count, kPool));
  std::normal_distribution<float> normal;
  for (float& value : pool) value = round_to(dtype, normal(random_));
  if (count <= kPool) return pool;
  std::vector<float> values(count);
  uint64_t bits = 0;
  for (int64_t i = 0; i < count; ++i) {
    bits = i % 4 == 0 ? random_() : bits / kPool;
    values[i] = pool[bits % kPool];
  }
  return values;
}

std::vector<int64_t> Synthetic::expert_ids(int64_t tokens, int64_t top_k, int64_t experts,
                                           Spread spread) {
  std::vector<int64_t> ids;
  if (spread == Spread::kOneExpert) {
    ids.assign(tokens * top_k, experts - 1);
    return ids;
  }
  if (spread == Spread::kShard) experts *= kShards;
  require(top_k <= experts, "top-k {} is more than the {} experts", top_k, experts);
  std::vector<int64_t> deck(experts);
  std::iota(deck.begin(), deck.end(), 0);
  if (spread == Spread::kZipf) {
    std::shuffle(deck.begin(), deck.end(), random_);
    std::vector<double> odds(experts);
    for (int64_t rank = 0; rank < experts; ++rank) odds[rank] = 1 / static_cast<double>(rank + 1);
    std::discrete_distribution<int64_t> draw(odds.begin(), odds.end());
    while (std::ssize(ids) < tokens * top_k) {
      const int64_t id = deck[draw(random_)];
      if (std::count(ids.end() - std::ssize(ids) % top_k, ids.end(), id) == 0) ids.push_back(id);
    }
    return ids;
  }
  for (int64_t slot = 0; slot < tokens * top_k; ++slot) {
    const int64_t choice = slot % top_k;
    std::swap(deck[choice], deck[choice + random_() % (experts - choice)]);
    ids.push_back(deck[choice]);
  }
  return ids;
}

std::vector<float> Synthetic::expert_weights(int64_t tokens, int64_t top_k, Dtype dtype) {
  std::uniform_real_distribution<float> uniform(0.2F, 1.8F);
  std::vector<float> weights(tokens * top_k);
  for (float& weight : weights) {
    weight = round_to(dtype, uniform(random_) / static_cast<float>(top_k));
  }
  return weights;
}

}  // namespace anyfp4::core
