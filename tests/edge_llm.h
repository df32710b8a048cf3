// Random layers as TensorRT-Edge-LLM exports and runs them, written from its description of the
// tensors. Nothing here uses the library's index functions or its router.
#pragma once

#include <functional>

#include "harness/exported.h"
#include "operation.h"

namespace anyfp4::core {

// A plugin's node, with its constant inputs, on the default device.
class Node {
 public:
  explicit Node(tensorrt::Attributes attributes, bool for_sm120 = false);

  const tensorrt::Attributes& attributes() const { return attributes_; }

  // `tokens` is x's shape without its last dimension.
  std::vector<tensorrt::Shape> shapes(const tensorrt::Shape& tokens) const;

  // Gives `run` random inputs, and compares every element of up to 48 tokens of its output.
  void expect_reference(int64_t tokens, size_t workspace_bytes,
                        const std::function<void(const tensorrt::Buffers&)>& run);

 private:
  int64_t number(const char* name, int64_t otherwise = 0) const;
  void choose_experts(std::span<const float> logits, Inputs& inputs) const;

  const Backend* backend_ = &find_backend("");
  Synthetic random_;
  tensorrt::Attributes attributes_;
  LayerSpec spec_;
  std::optional<Exported> exported_;
  std::vector<float> router_vector_;
};

}  // namespace anyfp4::core
