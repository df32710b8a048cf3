// Which of a model's matrices become FP4.
#pragma once

#include <deque>
#include <map>
#include <set>

#include "checkpoint/config.h"
#include "quantize/encode.h"
#include "quantize/filter.h"

namespace anyfp4::core {

// One FP4 module of the output.
struct Target {
  std::string name;
  std::vector<FloatMatrix> matrices;  // one, or each expert's for a stack that stays one
  bool stacked = false;
  FloatMatrix bias;         // one row, for an expert that is taken out of a stack
  std::string scale_group;  // whose members share a global scale
};

struct Selection {
  std::deque<FloatWeights> sources;
  std::multimap<const Tensor*, Target> targets;          // by the tensor that they come from
  std::map<const Tensor*, const FloatWeights*> widened;  // FP8 that is left, and so becomes BF16
  std::set<const Tensor*> dropped;          // biases that their targets write, and FP8's scales
  std::map<std::string, std::string> left;  // layers that stay as they are, and why
  std::map<std::string, std::string> left_tensors;  // others with rows and columns, likewise
};

Selection select_targets(const Tensors& tensors, const Config& config, Format format,
                         Filter filter);

}  // namespace anyfp4::core
