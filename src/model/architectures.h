// A model's layers from its config alone, for planning before the weights are downloaded.
#pragma once

#include <vector>

#include "checkpoint/dialects.h"
#include "checkpoint/layer_info.h"

namespace anyfp4::core {

struct Outline {
  struct Other {
    std::string module;
    int64_t bytes = 0;
    bool matrix = true;
  };

  std::vector<LayerInfo> layers;
  std::vector<Other> others;  // the weights that aren't FP4
  bool counts_all = true;
};

// Norms, vision towers and MTP layers are left out, and no release has them in FP4.
Outline outline_from_config(const Config& config, const Quantization& quantization);

}  // namespace anyfp4::core
