// Which of a 16-bit model's matrices become FP4.
#pragma once

#include <map>
#include <set>

#include "checkpoint/config.h"
#include "quantize/encode.h"

namespace anyfp4::core {

// One FP4 module of the output.
struct Target {
  std::string name;
  std::vector<FloatMatrix> matrices;  // one, or each expert's for a stack that stays one
  bool stacked = false;
  FloatMatrix bias;  // one row, for an expert that is taken out of a stack

  // Engines fuse modules that read the same input, and then keep only one global scale.
  std::string scale_group;
};

struct Selection {
  std::multimap<const Tensor*, Target> targets;  // by the tensor that they come from
  std::set<const Tensor*> absorbed;              // biases that their targets write
  std::map<std::string, std::string> left;       // modules that stay as they are, and why
};

Selection select_targets(const Tensors& tensors, const Config& config, Format format);

}  // namespace anyfp4::core
