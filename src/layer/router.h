// Routing: from a router's logits to each token's experts and their weights.
#pragma once

#include <cstdint>

#include "format/types.h"

namespace anyfp4::core {

// With z = logit + logit_bias, an expert's score is a function of z. The top_k with the largest
// score + correction_bias are chosen, best first, and the lower id wins a tie. A weight is
// score / (the chosen scores' sum, if `normalize`) x scale x expert_scale.
struct RouteStep {
  const void* logits = nullptr;
  int64_t stride = 0;  // 0 means contiguous
  Dtype dtype = Dtype::kFp32;
  int64_t tokens = 0;
  int experts = 0;
  int top_k = 0;
  Scoring scoring = Scoring::kSoftmax;
  bool normalize = true;
  float scale = 1;
  // [experts], or null.
  const float* logit_bias = nullptr;
  const float* correction_bias = nullptr;
  const float* expert_scale = nullptr;
  // Only the top_groups whose two best experts add up to most are chosen from.
  int groups = 1;
  int top_groups = 1;
  // [tokens], or null. A token with a nonzero byte gets ids of -1 and weights of 0.
  const uint8_t* padding = nullptr;

  int32_t* ids = nullptr;
  float* weights = nullptr;

  constexpr bool is_padding(int64_t token) const {
    return padding != nullptr && padding[token] != 0;
  }
};

class Backend;
struct Queue;

// Throws if it is wrong, and fills in its stride.
RouteStep checked(RouteStep step);

// Checks the step, and runs it.
void route(const RouteStep& step, const Backend& backend, const Queue& queue);

}  // namespace anyfp4::core
