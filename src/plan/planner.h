// Kernel selection: a pure function of a problem and a device. It allocates and times nothing.
#pragma once

#include <string_view>

#include "plan/refusals.h"

namespace anyfp4::core {

// What an estimate is multiplied by. Fewer bits cost accuracy, so each step down must win by more
// than the estimates' own error.
double handicap_of(Precision precision);

// Blackwell's if a kernel that needs it can be chosen for such a layer. The problem's own layout
// doesn't count.
Layout default_layout(const Problem& problem, const Device& device);

// Whether `anyfp4 tune` could give such a layer a kernel that it doesn't have yet.
bool awaits_admission(const Problem& problem, const Device& device);

// Whether a layer at a16 has a native kernel for FP8 activations, which are all that it lacks.
bool is_native_only_at_a8(Problem problem, const Device& device);

// Enough for any kernel, and for any smaller batch.
size_t workspace_bytes(const Problem& problem, const Device& device);

// How a kernel that doesn't refuse would run the problem.
Plan plan_for(const Kernel& kernel, const Problem& problem, const Device& device);

// The same for any kernel. Throws with the reason if it refuses.
Plan forced_plan(const Kernel& kernel, const Problem& problem, const Device& device);

// The best kernel, or the one that `forced` names. Throws with the reason if there is none.
Plan select_plan(const Problem& problem, const Device& device, std::string_view forced = {});

}  // namespace anyfp4::core
