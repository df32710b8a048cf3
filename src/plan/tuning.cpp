#include "plan/tuning.h"

#include <algorithm>
#include <cmath>

namespace anyfp4::core {

double correction(const KernelRecord& record, double tokens_per_expert) {
  if (record.timings.empty()) return 1;
  const Timing& few = record.timings.front();
  const Timing& many = record.timings.back();
  const double range = std::log(many.tokens_per_expert / few.tokens_per_expert);
  const double place =
      range > 0 ? std::clamp(std::log(tokens_per_expert / few.tokens_per_expert) / range, 0.0, 1.0)
                : 0;
  const double error =
      std::lerp(std::log(few.us / few.estimated_us), std::log(many.us / many.estimated_us), place);
  // The model is fitted to many layers and `tune` times one, so a small error says nothing about
  // the others. Only what exceeds it is corrected.
  constexpr double kUsualError = 0.2;
  return std::exp(error - std::clamp(error, -kUsualError, kUsualError));
}

}  // namespace anyfp4::core
