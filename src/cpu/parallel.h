#pragma once

#include <cstdint>

namespace anyfp4::core {

// Below this many multiplications or elements, waking threads costs more than it saves.
constexpr int64_t kParallelWork = 1 << 16;

}  // namespace anyfp4::core
