// Timing on either kind of device.
#pragma once

#include <functional>

#include "layer/backend.h"

namespace anyfp4::core {

void synchronize(const Backend& backend);

// `work` enqueues on the stream that it is given. On a GPU it is captured in a graph once, and the
// result is the median replay; on the CPU, the median run. Repeats for about `budget_us`.
double median_us(const Backend& backend, const std::function<void(void* stream)>& work,
                 double budget_us);

// What the device was seen to do. The CPU's arithmetic isn't measured, and is infinite.
struct Rates {
  double bytes_per_us = 0;
  double mma_flops_per_us = 0;
  double flops_per_us = 0;      // of the fastest instruction that we use on 16-bit inputs
  double fp8_flops_per_us = 0;  // of the fastest that these allow; from data sheets but on Hopper
  double fp4_flops_per_us = 0;
};

Rates measure_rates(const Backend& backend);

}  // namespace anyfp4::core
