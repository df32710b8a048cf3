// A model's layers from its config alone, for planning before the weights are downloaded.
#pragma once

#include <vector>

#include "checkpoint/dialects.h"
#include "checkpoint/layer_info.h"

namespace anyfp4::core {

// Routers, embeddings, vision towers and MTP layers are left out: no release has them in FP4.
std::vector<LayerInfo> layers_from_config(const Config& config, const Quantization& quantization);

}  // namespace anyfp4::core
