// Kernels that stand in for an engine's own.
#pragma once

#include <cstdint>

namespace anyfp4::core {

// Lets the next kernel start at once, and only then, after a pause, fills x with 16-bit `bits`.
void launch_slow_fill(void* x, int count, uint16_t bits, void* stream);

// Takes all the shared memory of half the SMs until the host clears `*hold`, which is pinned.
void launch_hog(const int* hold, int sm_count, int shared_bytes, void* stream);

}  // namespace anyfp4::core
