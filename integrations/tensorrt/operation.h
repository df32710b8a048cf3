// What the TensorRT plugins do, in terms that need none of TensorRT's headers.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "anyfp4/anyfp4.hpp"

namespace anyfp4::tensorrt {

using Value = std::variant<int64_t, float, std::string>;
using Attributes = std::map<std::string, Value>;
using Shape = std::vector<int64_t>;

enum class Type { kFloat, kHalf, kBf16, kInt8 };

// As a first dimension, this stands for any that hold the call's tokens.
constexpr int64_t kTokens = -1;

struct Tensor {
  std::string name;
  Type type;
  Shape shape;
};

struct Buffers {
  const void* const* inputs;
  void* out;
  void* workspace;
  void* stream;
};

// It holds no weights and never changes, so a plugin's clones share one.
class Operation {
 public:
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  const std::vector<Tensor>& inputs() const { return inputs_; }
  void require_inputs(size_t count) const;

  // The output has the type and shape of input x(), but for its last dimension. That is the last
  // but one of input last_codes().
  virtual int x() const = 0;
  virtual int last_codes() const = 0;

  // Checks the inputs' shapes.
  int64_t tokens_of(const std::vector<Shape>& shapes) const;

  virtual size_t workspace_bytes(int64_t tokens) const = 0;
  virtual void run(int64_t tokens, const Buffers& buffers) const = 0;

  // For an engine to keep, which has reserved workspace_bytes(most_tokens).
  Attributes stored(int64_t most_tokens) const;

 protected:
  // `attributes` are complete, as OperationKind::create() leaves them.
  Operation(Attributes attributes, const InPlaceShape& shape, const MoeOptions& moe, int64_t top_k);

  Type activations() const;
  void add_input(Tensor input) { inputs_.push_back(std::move(input)); }
  // Three inputs. `leading` is empty, or the number of experts.
  void add_weight(const std::string& prefix, const Shape& leading, int64_t rows, int64_t columns);
  static InPlaceWeight weight_at(const void* const* inputs);

  const Layer& layer() const { return layer_; }
  // All but its weights and routing.
  Call call_of(int64_t tokens, const Buffers& buffers) const;

 private:
  Attributes attributes_;
  int64_t top_k_;
  Layer layer_;
  std::vector<Tensor> inputs_;
};

struct OperationKind {
  const char* name;
  Attributes defaults;
  std::shared_ptr<const Operation> (*make)(const Attributes& complete);

  // `from_engine` says that they came from Operation::stored().
  std::shared_ptr<const Operation> create(const Attributes& attributes, bool from_engine) const;
};

const OperationKind& linear_kind();
const OperationKind& moe_kind();
const OperationKind& geforce_moe_kind();

inline int64_t integer(const Attributes& attributes, const char* name) {
  return std::get<int64_t>(attributes.at(name));
}

}  // namespace anyfp4::tensorrt
