// What a model's routed experts compute between their two GEMMs, from its config.
#pragma once

#include "checkpoint/config.h"

namespace anyfp4::core {

// `layer` is the name of the experts, since some constants differ from layer to layer. A key that
// may change their result, and that we don't follow for this model, is refused by name.
MoeOptions moe_options(const Config& config, const std::string& layer);

}  // namespace anyfp4::core
