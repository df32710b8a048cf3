// Kernel selection: a pure function of a problem and a device. It allocates and times nothing.
#pragma once

#include <string_view>

#include "plan/device.h"
#include "plan/kernels.h"
#include "plan/problem.h"

namespace anyfp4::core {

// Which of an MoE's steps share a launch.
enum class Fusion { kNone, kBothGemms, kDownAndSum };

struct Plan {
  Launch first;
  Launch down;  // MoE only; the same kernel as `first`
  int tile_tokens = 0;
  bool sorts = false;
  Fusion fusion = Fusion::kNone;
  Precision precision = Precision::kA16;  // what runs; never lower than the problem allows
  double estimated_us = 0;                // for ranking kernels, not a promise
};

// Why a device can't run a kernel on weights in this layout, or null if it can.
const char* device_refusal(const Kernel& kernel, Layout layout, const Device& device);

// The one condition that keeps a kernel from a problem, or null if there is none.
const char* refusal(const Kernel& kernel, const Problem& problem, const Device& device);

// Why a kernel that could run a problem isn't considered unless forced, or null.
const char* drawback(const Kernel& kernel, const Problem& problem);

// How a kernel that doesn't refuse would run the problem.
Plan plan_for(const Kernel& kernel, const Problem& problem, const Device& device);

// The best kernel, or the one that `forced` names. Throws with the reason if there is none.
Plan select_plan(const Problem& problem, const Device& device, std::string_view forced = {});

}  // namespace anyfp4::core
