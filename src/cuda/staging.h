// Packing and unpacking on a GPU. Rows pass a few at a time through one small buffer, so neither
// needs room for a second copy of a matrix. Both work on the calling thread's stream, and wait.
#pragma once

#include "layer/backend.h"

namespace anyfp4::core {

std::vector<PackReport> pack_on_gpu(std::span<const PackJob> jobs, const Backend& backend);
void unpack_on_gpu(std::span<const UnpackJob> jobs, const Backend& backend);

}  // namespace anyfp4::core
