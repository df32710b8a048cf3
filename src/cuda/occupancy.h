// Keeping blocks off an SM, by asking for shared memory that they don't need.
#pragma once

#include "plan/device.h"

namespace anyfp4::core {

// The driver takes this much shared memory for each block.
constexpr int kReservedSharedBytes = 1024;

// The least shared memory for a block with which an SM takes no more than `blocks` of them.
inline int shared_bytes_to_admit(int blocks, const Device& device) {
  return device.shared_bytes_per_sm / (blocks + 1) + 128 - kReservedSharedBytes;
}

}  // namespace anyfp4::core
