#include "harness/timing.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#if ANYFP4_WITH_CUDA
#include "harness/gpu.h"
#endif

namespace anyfp4::core {
namespace {

double median_of(const std::function<double()>& sample_us, double budget_us) {
  const double warm_up = sample_us();
  std::vector<double> samples(static_cast<size_t>(std::clamp(budget_us / warm_up, 3.0, 101.0)));
  std::generate(samples.begin(), samples.end(), sample_us);
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

// Far more than any cache holds.
constexpr int64_t kReadBytes = int64_t{1} << 30;

}  // namespace

void synchronize([[maybe_unused]] const Backend& backend) {
#if ANYFP4_WITH_CUDA
  if (!backend.device().is_gpu()) return;
  const DeviceScope scope(backend.index());
  check_cuda(cudaDeviceSynchronize(), "running a layer");
#endif
}

double median_us([[maybe_unused]] const Backend& backend,
                 const std::function<void(void* stream)>& work, double budget_us) {
#if ANYFP4_WITH_CUDA
  if (backend.device().is_gpu()) {
    const DeviceScope scope(backend.index());
    const Graph graph(work);
    return median_of([&] { return graph.replay_us(); }, budget_us);
  }
#endif
  return median_of(
      [&] {
        const auto start = std::chrono::steady_clock::now();
        work(nullptr);
        return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
            .count();
      },
      budget_us);
}

Rates measure_rates(const Backend& backend) {
  constexpr double kBudgetUs = 20000;
  const Memory memory = backend.allocate(kReadBytes);
  backend.fill(memory.get(), 1, kReadBytes);
#if ANYFP4_WITH_CUDA
  if (backend.device().is_gpu()) {
    const int sms = backend.device().sm_count;
    const auto read = [&](void* stream) { launch_read(memory.get(), kReadBytes, sms, stream); };
    const auto rate_of = [&](auto launch, auto... options) {
      double flops = 0;
      const auto work = [&](void* stream) {
        flops = launch(memory.get(), sms, options..., stream);
      };
      const double us = median_us(backend, work, kBudgetUs);
      return flops / us;
    };
    const double mma = rate_of(launch_mma);
    Rates rates{kReadBytes / median_us(backend, read, kBudgetUs), mma, mma,
                std::max(mma, backend.device().fp8_flops_per_us)};
    if constexpr (ANYFP4_WITH_HOPPER_CEILINGS) {
      if (backend.device().capability == 90) {
        rates.flops_per_us = rate_of(launch_wgmma, false);
        rates.fp8_flops_per_us = rate_of(launch_wgmma, true);
      }
    }
    rates.fp4_flops_per_us = std::max(rates.fp8_flops_per_us, backend.device().fp4_flops_per_us);
    return rates;
  }
#endif
  auto* words = reinterpret_cast<uint64_t*>(memory.get());
  const auto read = [&](void* /*stream*/) {
    uint64_t sum = 0;
#pragma omp parallel for reduction(+ : sum)
    for (int64_t i = 0; i < kReadBytes / 8; ++i) sum += words[i];
    words[0] = sum;
  };
  return {kReadBytes / median_us(backend, read, kBudgetUs), INFINITY, INFINITY, INFINITY, INFINITY};
}

}  // namespace anyfp4::core
