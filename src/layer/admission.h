// Has a GPU's native kernels checked without the user's asking. That is `anyfp4 tune` in a process
// of its own, since the caller may have started CUDA and so can't fork.
#pragma once

#include "layer/backend.h"

namespace anyfp4::core {

// Returns once the profile has a verdict on each kernel, or else warns why it hasn't.
void admit_native_kernels(const Backend& backend);

}  // namespace anyfp4::core
