// The plan of a whole model: kernels and memory for each kind of layer.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "base/json.h"
#include "plan/device.h"

namespace anyfp4::core {

struct ModelPlanOptions {
  std::optional<Precision> precision;  // if empty, what each layer declares
  std::vector<int64_t> tokens = {1, 4096};
  int64_t tensor_parallel = 1;
  int64_t expert_parallel = 1;
};

// Takes the layers from the folder's tensors if it has any, and else from its config files.
Report plan_model(const std::filesystem::path& folder, const Device& device,
                  const ModelPlanOptions& options);

}  // namespace anyfp4::core
