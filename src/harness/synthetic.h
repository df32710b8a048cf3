// Seeded random layers and inputs, for `check`, `bench` and the tests.
#pragma once

#include <array>
#include <memory>
#include <random>
#include <vector>

#include "format/weight.h"

namespace anyfp4::core {

// How tokens choose experts.
enum class Spread {
  kUniform,
  kZipf,       // the n-th most popular expert is drawn 1 / n as often as the first
  kOneExpert,  // every slot names the same one
  kShard,      // uniform over kShards times as many, of which this rank has the first
};
constexpr auto names_of(Spread) { return std::array{"uniform", "zipf", "one_expert", "shard"}; }
constexpr int64_t kShards = 8;

// Makes weights, and owns the bytes that they view.
class Synthetic {
 public:
  explicit Synthetic(uint64_t seed = 1) : random_(seed) {}

  // Random codes and scales. Each matrix gets its own global scale, of a size that keeps a
  // Gaussian input's outputs near 1.
  Weight weight(const WeightShape& shape, int64_t experts = 1, bool bias = false);

  LayerSpec linear(const WeightShape& shape, bool bias = false);

  // `up` is an expert's I x H.
  LayerSpec moe(const WeightShape& up, int64_t experts, ActivationKind activation,
                bool bias = false);

  // Gives such a layer a shared expert of that width, with biases if it has them.
  void add_shared(LayerSpec& moe, int64_t width);

  std::vector<float> gaussian(int64_t count, Dtype dtype = Dtype::kFp32);

  // [tokens, top_k], and distinct within a token unless all are on one expert.
  std::vector<int64_t> expert_ids(int64_t tokens, int64_t top_k, int64_t experts,
                                  Spread spread = Spread::kUniform);

  // [tokens, top_k], summing to about 1 within a token.
  std::vector<float> expert_weights(int64_t tokens, int64_t top_k, Dtype dtype = Dtype::kFp32);

  // Keeps bytes alive as long as this object.
  uint8_t* keep(std::vector<uint8_t> bytes) { return owned_.emplace_back(std::move(bytes)).data(); }

 private:
  uint8_t* random_bytes(int64_t count, uint8_t mask, uint8_t offset);

  std::mt19937_64 random_;
  std::vector<std::vector<uint8_t>> owned_;
};

}  // namespace anyfp4::core
