// Plans in a form for people and programs to read.
#pragma once

#include "base/json.h"
#include "plan/planner.h"

namespace anyfp4::core {

// What such a layer would run if it were made after `anyfp4 tune` had admitted the native kernels.
Plan plan_after_tune(Problem problem, const Device& device);

// The kernel that select_plan() picks, at which precision, and why not each of the others.
Report explain(const Problem& problem, const Device& device, std::string_view forced = {});

}  // namespace anyfp4::core
