// The support matrix, worked out by the planner for a full build after `anyfp4 tune`.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "plan/device.h"

namespace anyfp4::core {

// How we know that a kernel works on a device.
enum class Evidence {
  kHardware,  // it ran on one
  kTwin,      // its source ran on an H100, with any instruction that an H100 lacks emulated
  kCompiled,  // its main loop has never run
};
constexpr auto names_of(Evidence) { return std::array{"hardware", "twin", "compiled"}; }

inline constexpr std::array kSupportedOperations = {"linear decode", "linear prefill", "moe decode",
                                                    "moe prefill"};

struct SupportCell {
  std::string kernels;  // a name without its tile
  Precision runs_at = Precision::kA16;
  Evidence evidence = Evidence::kCompiled;

  bool operator==(const SupportCell&) const = default;
};

struct SupportRow {
  std::string device;  // "sm_120", "later" or "cpu"
  Format format = Format::kNvfp4;
  Precision allowed = Precision::kA16;
  std::array<SupportCell, kSupportedOperations.size()> cells;
};

// By device, then precision, then format.
std::vector<SupportRow> support_matrix();

}  // namespace anyfp4::core
