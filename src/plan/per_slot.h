// How the per-slot kernel's two launches share out an MoE layer.
#pragma once

#include "plan/device.h"
#include "plan/kernels.h"
#include "plan/problem.h"

namespace anyfp4::core {

Launch arrange_per_slot_up(const Kernel& kernel, const Problem& problem, const Device& device);
Launch arrange_per_slot_down(const Kernel& kernel, const Problem& problem, const Device& device);

}  // namespace anyfp4::core
