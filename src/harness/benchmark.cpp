#include "harness/benchmark.h"

#include <algorithm>
#include <numeric>

namespace anyfp4::core {
namespace {

// Five times an H100's L2, and twice the largest of any GPU's.
constexpr int64_t kColdBytes = 256 << 20;

// Keeps tiny layers from taking thousands of allocations; they may stay in cache.
constexpr int64_t kMostCopies = 512;

}  // namespace

std::vector<Layer> cold_copies(const LayerSpec& spec, const Backend& backend,
                               std::optional<Layout> layout) {
  std::vector<Layer> copies;
  do {
    copies.emplace_back(spec, backend, layout);
  } while (copies.size() * copies.front().packed_bytes() < kColdBytes &&
           copies.size() < kMostCopies);
  return copies;
}

Benchmark::Benchmark(std::span<const Layer> copies, const LayerSpec& spec, const Inputs& inputs)
    : copies_(copies), trial_(copies.front(), inputs), reference_(spec, inputs, 3) {
  const Problem problem = copies.front().problem(inputs.tokens, inputs.top_k, inputs.dtype);
  const int64_t experts = std::max<int64_t>(problem.experts - problem.shared, 1);
  // Numbers the experts in the order of their first use.
  std::vector<int64_t> rank(experts, -1);
  int64_t touched = problem.is_moe() ? 0 : 1;
  int64_t empty_slots = 0;
  for (const int64_t id : inputs.ids) {
    if (id >= experts) {
      ++empty_slots;
    } else if (rank[id] < 0) {
      rank[id] = touched++;
    }
  }
  bytes_ = static_cast<double>((touched + problem.shared) * problem.stored_bytes() +
                               inputs.tokens * (spec.inputs() + spec.outputs()) *
                                   bytes_of(inputs.dtype));
  const int64_t products_per_slot = problem.products_per_token() / problem.top_k;
  flops_ = 2 * static_cast<double>(problem.slots() - empty_slots) *
           static_cast<double>(products_per_slot);

  // About a millisecond of an H100, so that starting the graph doesn't count, in whole rounds.
  const double calls = std::clamp(std::min(3e9 / bytes_, 5e11 / flops_), 2.0, 256.0);
  calls_ = round_up(static_cast<int64_t>(calls), std::ssize(copies));
  for (int64_t round = 0; problem.is_moe() && round < calls_ / std::ssize(copies); ++round) {
    std::vector<int64_t> ids = inputs.ids;
    for (int64_t& id : ids) id = id >= experts ? id : (rank[id] + round * touched) % experts;
    routings_.push_back(upload(copies.front().backend(), ids, inputs.ids_dtype));
  }
}

Comparison Benchmark::check(const Plan& plan) {
  trial_.poison();
  copies_.front().run(trial_.call(), plan);
  return compare(reference_.at(plan.arithmetic), trial_.output(reference_.sample()));
}

double Benchmark::time_us(const Plan& plan, bool dependent_launch, double budget_us) const {
  const auto work = [&](void* stream) {
    Call call = trial_.call();
    call.queue = {stream, dependent_launch};
    for (int64_t i = 0; i < calls_; ++i) {
      if (!routings_.empty()) call.routing.ids = routings_[i / copies_.size()].get();
      copies_[i % copies_.size()].run(call, plan);
    }
  };
  return median_us(copies_.front().backend(), work, budget_us) / static_cast<double>(calls_);
}

double Benchmark::floor_us(const Rates& rates, Precision allowed) const {
  const double rate = allowed == Precision::kA16  ? rates.flops_per_us
                      : allowed == Precision::kA8 ? rates.fp8_flops_per_us
                                                  : rates.fp4_flops_per_us;
  return std::max(bytes_ / rates.bytes_per_us, flops_ / rate);
}

}  // namespace anyfp4::core
