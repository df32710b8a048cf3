// Routes one token, on the host or the device. `Lanes` are the workers that share it: a warp, or a
// lone thread. Lane i has experts i, i + kCount and so on.
//
// Each expert has a distinct integer rank, so the next choice is simply the largest rank below the
// last. That needs no list of the chosen, and so no limit on experts or top_k.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "base/math.h"
#include "layer/router.h"

namespace anyfp4::core {

// Values for this many experts and groups are kept, and any others are worked out on each use.
struct RouteCache {
  std::array<float, 1024> experts;
  std::array<float, 128> groups;
};

// Orders by value, and then by the lower index. NaNs come last, and 0 is below every rank.
ANYFP4_HOST_DEVICE inline uint64_t rank_of(float value, int index) {
  const auto bits = std::bit_cast<uint32_t>(value + 0.0F);  // which turns -0 into 0
  const uint32_t ordered = std::isnan(value) ? 0 : bits >> 31 != 0 ? ~bits : bits | 1U << 31;
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(index);
}

constexpr int index_of(uint64_t rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

// Calls take(place, rank) for the `wanted` largest of rank(0) to rank(count - 1), in order.
template <typename Lanes, typename Rank, typename Take>
ANYFP4_HOST_DEVICE void take_largest(Lanes lanes, int count, int wanted, Rank rank, Take take) {
  // A lane holds its next few in order. In a warp, few lanes win often enough to look again.
  constexpr int kHeld = 4;
  std::array<uint64_t, kHeld> held{};
  int left = 0;
  uint64_t last = UINT64_MAX;
  for (int place = 0; place < wanted; ++place) {
    if (left == 0) {
      for (int i = lanes.index; i < count; i += Lanes::kCount) {
        uint64_t own = rank(i);
        if (own >= last || own < held.back()) continue;
        for (uint64_t& other : held)
          own = std::min(own, std::exchange(other, std::max(own, other)));
      }
      left = kHeld;
    }
    last = lanes.largest(held[0]);
    take(place, last);
    if (held[0] != last) continue;
    for (int i = 0; i < kHeld; ++i) held[i] = i + 1 < kHeld ? held[i + 1] : 0;
    --left;
  }
}

// Returns a function that gives value(i), from `cache` where that has room.
template <typename Lanes, size_t kSize, typename Value>
ANYFP4_HOST_DEVICE auto cached(Lanes lanes, std::array<float, kSize>& cache, int count,
                               Value value) {
  constexpr int kKept = kSize;
  for (int i = lanes.index; i < count && i < kKept; i += Lanes::kCount) cache[i] = value(i);
  lanes.sync();
  return [&cache, value](int i) { return i < kKept ? cache[i] : value(i); };
}

ANYFP4_HOST_DEVICE inline float value_or_zero(const float* values, int index) {
  return values != nullptr ? values[index] : 0;
}

// From an expert's z, its logit with its bias, to its score and to the merit that it is chosen by.
class Scores {
 public:
  ANYFP4_HOST_DEVICE explicit Scores(const RouteStep& step) : step_(&step) {}

  // Scores rise with z, which still tells experts apart where their scores round to the same.
  ANYFP4_HOST_DEVICE bool merit_is_z() const {
    return step_->correction_bias == nullptr && step_->top_groups == step_->groups;
  }

  // Comes before any score. `z(expert)` reads the token's row.
  template <typename Lanes, typename Z>
  ANYFP4_HOST_DEVICE void measure(Lanes lanes, Z z) {
    if (step_->scoring != Scoring::kSoftmax) return;
    for (int e = lanes.index; e < step_->experts; e += Lanes::kCount) {
      largest_ = std::max(largest_, z(e));  // GCC 12 for Arm crashes on fmaxf here.
    }
    largest_ = lanes.largest(largest_);
    for (int e = lanes.index; e < step_->experts; e += Lanes::kCount) {
      total_ += expf(z(e) - largest_);
    }
    total_ = lanes.sum(total_);
  }

  ANYFP4_HOST_DEVICE float score(float z) const {
    if (step_->scoring == Scoring::kSoftmax) return expf(z - largest_) / total_;
    if (step_->scoring == Scoring::kSigmoid) return 1 / (1 + expf(-z));
    return sqrtf(fmaxf(z, 0) + log1pf(expf(-fabsf(z))));
  }

  ANYFP4_HOST_DEVICE float merit(float z, float correction) const {
    return merit_is_z() ? z : score(z) + correction;
  }

  // The weight of a chosen expert, given the sum of their scores. The models that normalize
  // sigmoids add to that, so that scores of zero give weights of zero.
  ANYFP4_HOST_DEVICE float weight(int expert, float score, float sum) const {
    const float factor = step_->normalize ? step_->scale / (sum + 1e-20F) : step_->scale;
    return score * (factor * (step_->expert_scale != nullptr ? step_->expert_scale[expert] : 1));
  }

 private:
  const RouteStep* step_;
  float largest_ = -INFINITY;
  float total_ = 0;
};

// A group counts by its two best merits, and a NaN for nothing.
struct BestTwo {
  ANYFP4_HOST_DEVICE void add(float merit) {
    merit = fmaxf(merit, -INFINITY);
    second = fmaxf(second, fminf(best, merit));
    best = fmaxf(best, merit);
  }
  ANYFP4_HOST_DEVICE float of_group(int size) const { return size > 1 ? best + second : best; }

  float best = -INFINITY;
  float second = -INFINITY;
};

template <typename Lanes>
ANYFP4_HOST_DEVICE void route_nowhere(const RouteStep& step, int64_t token, Lanes lanes) {
  for (int place = lanes.index; place < step.top_k; place += Lanes::kCount) {
    step.ids[token * step.top_k + place] = -1;
    step.weights[token * step.top_k + place] = 0;
  }
}

// `logit(expert)` reads the token's row.
template <typename Lanes, typename Logit>
ANYFP4_HOST_DEVICE void route_token(const RouteStep& step, int64_t token, Lanes lanes,
                                    RouteCache& cache, Logit logit) {
  if (step.is_padding(token)) return route_nowhere(step, token, lanes);
  const auto z = [&](int e) { return logit(e) + value_or_zero(step.logit_bias, e); };
  Scores scores(step);
  scores.measure(lanes, z);
  const bool grouped = step.top_groups < step.groups;
  const auto merit = cached(lanes, cache.experts, step.experts, [&](int e) {
    return scores.merit(z(e), value_or_zero(step.correction_bias, e));
  });

  const int size = step.experts / step.groups;
  const auto group_merit = cached(lanes, cache.groups, grouped ? step.groups : 0, [&](int group) {
    BestTwo two;
    for (int e = group * size; e < (group + 1) * size; ++e) two.add(merit(e));
    return two.of_group(size);
  });
  const auto group_rank = [&](int group) { return rank_of(group_merit(group), group); };
  uint64_t last_group = 0;
  take_largest(lanes, step.groups, grouped ? step.top_groups : 0, group_rank,
               [&](int, uint64_t rank) { last_group = rank; });

  int32_t* ids = step.ids + token * step.top_k;
  float* weights = step.weights + token * step.top_k;
  const auto write_id = [&](int place, uint64_t rank) {
    if (place % Lanes::kCount == lanes.index) ids[place] = index_of(rank);
  };
  const auto rank = [&](int e) { return rank_of(merit(e), e); };
  if (grouped) {
    take_largest(
        lanes, step.experts, step.top_k,
        [&](int e) { return group_rank(e / size) >= last_group ? rank(e) : 0; }, write_id);
  } else {
    take_largest(lanes, step.experts, step.top_k, rank, write_id);
  }

  float sum = 0;
  for (int place = lanes.index; place < step.top_k; place += Lanes::kCount) {
    sum += weights[place] = scores.score(z(ids[place]));
  }
  sum = lanes.sum(sum);
  for (int place = lanes.index; place < step.top_k; place += Lanes::kCount) {
    weights[place] = scores.weight(ids[place], weights[place], sum);
  }
}

}  // namespace anyfp4::core
