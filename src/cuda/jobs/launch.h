// Enqueues a whole layer around the persistent kernel.
#pragma once

#include "cuda/jobs/design.h"
#include "layer/launcher.h"

namespace anyfp4::core::jobs {

// The kernel for some weights. It takes a Params.
using Entry = const void* (*)(const Kernel& kernel, const Packed& weights, Dtype dtype);

// `quantizer` is for Stream::quantize().
void run_layer(const Work& work, const Plan& plan, const Design& design, Entry entry,
               const void* quantizer = nullptr);

}  // namespace anyfp4::core::jobs
