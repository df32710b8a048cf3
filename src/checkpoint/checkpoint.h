// An FP4 checkpoint. Opening it checks names, types and shapes; values are read a layer at a time.
#pragma once

#include <array>
#include <span>

#include "checkpoint/dialects.h"
#include "checkpoint/layer_info.h"

namespace anyfp4::core {

class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);

  const std::string& dialect() const { return quantization_.dialect; }

  // FP4 and other layers, in the order of their names.
  const std::vector<LayerInfo>& layers() const { return layers_; }

  // These view the checkpoint's files. Any expert's projection can be had as a linear layer.
  LayerSpec linear(std::span<const std::string> names) const;
  LayerSpec moe(const std::string& name) const;

  // One matrix, likewise.
  Weight weight(const std::string& name) const;

  // Its values, [rows, columns], for a module that isn't a linear layer. They include its
  // pre_quant_scale. `name` may also be that of a tensor of FP8 weights.
  void dequantize(const std::string& name, Dtype dtype, void* out) const;

  // Every FP4 matrix, and the file of each tensor that belongs to none.
  Report contents() const;
  std::vector<const Tensor*> other_tensors() const;

  // Runs `pack` on one of those. What is wrong with its values is the checkpoint's fault.
  template <typename Pack>
  auto load(Pack pack) const {
    return blaming(folder_, pack);
  }

  // For after that, where the layer's device shares the host's memory: the files that it was read
  // from would stay cached there, beside its packed copy.
  void release_files_of(const LayerSpec& spec) const;

 private:
  // The names of the modules of an expert: gate, up and down.
  using Expert = std::array<std::string, 3>;

  void list_other_layers(const Scanner& scanner);
  void list_fp4_layers();
  LayerInfo describe_experts(const std::string& name, const std::vector<Expert>& experts) const;
  Precision precision_of(std::span<const std::string> modules) const;
  Weight read_weight(std::span<const std::string> modules) const;
  [[noreturn]] void refuse_name(const std::string& name, const char* wanted) const;

  std::filesystem::path folder_;
  Config config_;
  Quantization quantization_;
  Tensors tensors_;
  std::map<std::string, Module> modules_;
  std::unordered_set<const Tensor*> claimed_;
  std::map<std::string, std::vector<Expert>> experts_;
  std::vector<LayerInfo> layers_;
};

}  // namespace anyfp4::core
