// Why a kernel doesn't run a problem. Each function returns the one reason, or null for none.
#pragma once

#include "plan/family.h"

namespace anyfp4::core {

// The device can't run the kernel, on weights in any layout or in this one.
const char* device_refusal(const Kernel& kernel, const Device& device);
const char* device_refusal(const Kernel& kernel, Layout layout, const Device& device);

// The kernel can't run the problem.
const char* refusal(const Kernel& kernel, const Problem& problem, const Device& device);

// The plan would add up a token's slots in order, even if the layer allowed an atomic sum.
const char* atomic_sum_refusal(const Plan& plan, const Problem& problem);

// Its sums would come out too low. This is one of the drawbacks.
const char* lean_drawback(const Kernel& kernel, const Problem& problem, const Device& device);

// It could, but isn't considered unless forced. The text may belong to `device`.
const char* drawback(const Kernel& kernel, const Problem& problem, const Device& device);

}  // namespace anyfp4::core
