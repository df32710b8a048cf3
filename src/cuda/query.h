// What the driver says about this machine's GPUs.
#pragma once

#include "plan/device.h"

namespace anyfp4::core {

// A driver that is too old is an error, and a missing one is not.
int gpu_count();

Device query_device(int index);

}  // namespace anyfp4::core
