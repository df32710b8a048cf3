// Collects a checkpoint's FP4 matrices, and keeps track of the tensors that they account for.
#pragma once

#include <map>
#include <optional>
#include <unordered_set>

#include "checkpoint/config.h"
#include "checkpoint/names.h"
#include "checkpoint/safetensors.h"
#include "format/weight.h"

namespace anyfp4::core {

// Some elements of a float tensor; none if the tensor is null.
struct Floats {
  const Tensor* tensor = nullptr;
  int64_t first = 0;
  int64_t step = 1;
};

// One FP4 matrix, not yet read.
struct Module {
  const Tensor* origin = nullptr;  // holds the codes
  const Tensor* scales_origin = nullptr;
  WeightShape shape;
  ByteMatrix codes;
  ByteMatrix scales;
  Floats global_scale;
  Floats input_scale;
  Floats pre_quant_scale;
  Floats bias;
  bool scales_divide = false;  // the two scalars are stored as reciprocals
};

// The matrices of all experts in one tensor: the first expert's, and the distance to the next.
struct Stack {
  Module first;
  int64_t experts = 0;
  int64_t code_bytes = 0;
  int64_t scale_bytes = 0;
};

enum class Stacking { kDown, kUp, kGateThenUp, kAlternating };

class Scanner {
 public:
  Scanner(const Tensors& tensors, const Config& config) : tensors_(&tensors), config_(&config) {}

  const Config& config() const { return *config_; }
  const Tensor* peek(const std::string& name) const { return tensors_->find(name); }

  // Accounts for a tensor that `owner` can't do without.
  const Tensor& need(const Tensor& owner, const std::string& name);

  // Accounts for a float tensor, if there is one. It must have one of these element counts.
  Floats floats(const std::string& name, std::initializer_list<int64_t> counts);
  Floats need_floats(const Tensor& owner, const std::string& name,
                     std::initializer_list<int64_t> counts);

  // Allows a tensor within an FP4 layer that has no bearing on its result. The engine may want it.
  void allow(const std::string& name) { allowed_.insert(peek(name)); }

  // Accounts for one that says nothing new.
  void ignore(const std::string& name) { claimed_.insert(peek(name)); }

  // The module `name`, from codes [N, K/2] and scales [N, K/block], with its bias if it has one.
  // N may be several axes.
  Module& add_matrix(const std::string& name, const Tensor& codes, const Tensor& scales);

  // The modules `container`.{expert}.{gate_proj, up_proj or down_proj}.
  void add_stack(const std::string& container, const Stack& stack, Stacking stacking);

  // Declares that a tensor under this name which nothing accounts for changes an FP4 layer.
  void own(const std::string& prefix) { owned_.insert(prefix); }

  bool claimed(const Tensor& tensor) const { return claimed_.contains(&tensor); }

  // Refuses an unclaimed tensor that belongs to an FP4 layer.
  void check_stray(const Tensor& tensor) const;

  std::map<std::string, Module> take_modules() { return std::move(modules_); }
  std::unordered_set<const Tensor*> take_claimed() { return std::move(claimed_); }

 private:
  Module& add(const std::string& name, const Module& module);

  const Tensors* tensors_;
  const Config* config_;
  std::map<std::string, Module> modules_;
  std::unordered_set<const Tensor*> claimed_;
  std::unordered_set<const Tensor*> allowed_;
  std::unordered_set<std::string> owned_;
};

// The format that a tensor of block scales implies, if it is one of FP4's.
std::optional<Format> format_of_scales(const Tensor& scales);

// The shape of a matrix that has so many bytes of codes and of scales to a row.
WeightShape checked_shape(const Tensor& scales, int64_t rows, int64_t code_bytes,
                          int64_t scale_bytes);

}  // namespace anyfp4::core
