// What a checkpoint may hold, so that a hostile one costs little time and memory. Each is several
// times what any published model needs. docs/checkpoints.md lists them.
#pragma once

#include <cstdint>

namespace anyfp4::core {

constexpr int64_t kMostHeaderBytes = 100'000'000;  // the format's own limit
constexpr int64_t kMostIndexBytes = 512 << 20;
constexpr int64_t kMostConfigBytes = 64 << 20;
constexpr int64_t kMostConfigValues = 1 << 21;
constexpr int kDeepestNesting = 64;  // Copying and printing JSON recurse.
constexpr int64_t kMostTensors = 1 << 22;
constexpr int64_t kMostStackedMatrices = 1 << 20;
constexpr int64_t kMostNameBytes = 1024;
constexpr int64_t kMostAxes = 16;

}  // namespace anyfp4::core
