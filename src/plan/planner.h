// Kernel selection: a pure function of a problem and a device. It allocates and times nothing.
#pragma once

#include <string_view>

#include "plan/refusals.h"

namespace anyfp4::core {

// Which of an MoE's steps share a launch.
enum class Fusion { kNone, kBothGemms, kDownAndSum };

struct Plan {
  Launch first;
  Launch down;  // MoE only; the same kernel as `first`
  int tile_tokens = 0;
  bool sorts = false;
  Fusion fusion = Fusion::kNone;
  Precision allowed = Precision::kA16;
  double estimated_us = 0;  // for ranking kernels, not a promise

  // What runs; never lower than the problem allows.
  Precision precision() const { return first.kernel->precision(); }
  Arithmetic arithmetic() const { return first.kernel->arithmetic(allowed); }

  // The estimate, with a handicap for each step down in precision.
  double cost() const;
};

// Blackwell's if a native kernel can be chosen for such a layer, whatever the problem's own layout.
Layout default_layout(const Problem& problem, const Device& device);

// Whether `anyfp4 tune` could give such a layer a native kernel that it doesn't have yet.
bool awaits_admission(const Problem& problem, const Device& device);

// How a kernel that doesn't refuse would run the problem.
Plan plan_for(const Kernel& kernel, const Problem& problem, const Device& device);

// The best kernel, or the one that `forced` names. Throws with the reason if there is none.
Plan select_plan(const Problem& problem, const Device& device, std::string_view forced = {});

}  // namespace anyfp4::core
