// Runs a layer on given inputs, on any device, and compares it with the reference.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "format/reference.h"
#include "harness/synthetic.h"
#include "layer/layer.h"

namespace anyfp4::core {

struct Inputs {
  int64_t tokens = 0;
  Dtype dtype = Dtype::kBf16;
  std::vector<float> x;  // values of `dtype`

  int64_t top_k = 1;
  std::vector<int64_t> ids;
  std::vector<float> weights;       // values of `weights_dtype`
  std::vector<int32_t> expert_map;  // may be empty
  Dtype ids_dtype = Dtype::kInt32;
  Dtype weights_dtype = Dtype::kFp32;
  std::vector<float> shared_weights;  // likewise; may be empty
};

Inputs random_inputs(Synthetic& random, const LayerSpec& spec, int64_t tokens, int64_t top_k,
                     Dtype dtype, Spread spread = Spread::kUniform);

template <typename T>
Memory upload_bytes(const Backend& backend, std::span<const T> values) {
  Memory memory = backend.allocate(values.size_bytes());
  backend.copy(memory.get(), values.data(), values.size_bytes());
  return memory;
}

Memory upload(const Backend& backend, std::span<const float> values, Dtype dtype);
Memory upload(const Backend& backend, std::span<const int64_t> values, Dtype dtype);

// A call with its arrays on the layer's device. Output and workspace start as 0xFF bytes, which
// are NaNs and ids of -1.
class Trial {
 public:
  Trial(const Layer& layer, const Inputs& inputs);

  Call& call() { return call_; }
  const Call& call() const { return call_; }

  // Returns them to that state.
  void poison() const;

  // Waits for the device.
  std::vector<float> output(std::span<const int64_t> tokens) const;
  std::vector<float> output() const;

 private:
  int64_t row_bytes() const { return layer_->outputs() * bytes_of(call_.dtype); }

  const Layer* layer_;
  std::vector<Memory> arrays_;
  Call call_;
};

// All tokens if there are at most `most`; else that many, spread out, with the first and last.
std::vector<int64_t> sample_tokens(int64_t tokens, int64_t most);

Expected expected_output(const LayerSpec& spec, const Inputs& inputs,
                         std::span<const int64_t> tokens, Arithmetic arithmetic = {});

// The same for whichever arithmetic a plan has, each worked out at most once.
class Reference {
 public:
  Reference(const LayerSpec& spec, const Inputs& inputs, int64_t most_tokens = INT64_MAX)
      : spec_(&spec), inputs_(&inputs), sample_(sample_tokens(inputs.tokens, most_tokens)) {}

  const std::vector<int64_t>& sample() const { return sample_; }
  const Expected& at(Arithmetic arithmetic);

 private:
  const LayerSpec* spec_;
  const Inputs* inputs_;
  std::vector<int64_t> sample_;
  std::map<Arithmetic, Expected> known_;
};

struct Comparison {
  int64_t wrong = 0;
  double worst = 0;  // the largest error, as a share of its tolerance
  std::string worst_element;
};

Comparison compare(const Expected& expected, std::span<const float> actual);

// The norm of the difference, as a share of the expected values' norm.
double relative_error(const Expected& expected, std::span<const float> actual);

}  // namespace anyfp4::core
