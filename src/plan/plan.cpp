#include "plan/plan.h"

#include <cmath>
#include <numbers>

namespace anyfp4::core {
namespace {

// How many tiles beyond its first an expert can expect. Its count is taken as normal, with the
// variance of chance and that of a router whose experts differ by a tenth.
double further_tiles(double mean, int tile_tokens) {
  const double deviation = std::sqrt(mean + mean * mean / 100);
  if (deviation > tile_tokens / 2.0) return mean / tile_tokens - 0.5;
  double tiles = std::max(std::floor((mean - 3 * deviation) / tile_tokens), 0.0);
  for (auto full = static_cast<int64_t>(tiles) + 1;; ++full) {
    const double z = (static_cast<double>(full * tile_tokens) + 0.5 - mean) / deviation;
    if (z > 3) return tiles;
    tiles += std::erfc(z / std::numbers::sqrt2) / 2;
  }
}

}  // namespace

Load expected_load(const Problem& problem, int tile_tokens) {
  const auto tokens = static_cast<double>(problem.tokens);
  if (!problem.is_moe()) return {tile_tokens, tokens, 1, std::ceil(tokens / tile_tokens), tokens};
  const auto shared = static_cast<double>(problem.shared);
  const double experts = static_cast<double>(problem.experts) - shared;
  const double top_k = static_cast<double>(problem.top_k) - shared;
  const double routed = std::max(static_cast<double>(problem.routed_experts), experts);
  const double slots = tokens * top_k * experts / routed;
  const double chosen = std::min(top_k / routed, 1.0);
  // One token's count is exact, and must not round up to an extra block.
  const double active = problem.tokens == 1 ? slots : experts * (1 - std::pow(1 - chosen, tokens));
  const double further =
      problem.tokens <= tile_tokens ? 0 : experts * further_tiles(slots / experts, tile_tokens);
  const double tiles = active + further + shared * std::ceil(tokens / tile_tokens);
  return {tile_tokens, slots + shared * tokens, active + shared, tiles, tokens, true};
}

}  // namespace anyfp4::core
