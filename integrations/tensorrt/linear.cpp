// A linear layer, with its weights laid out as one of Edge-LLM's experts.

#include "operation.h"

namespace anyfp4::tensorrt {
namespace {

InPlaceShape shape_of(const Attributes& attributes) {
  InPlaceShape shape;
  shape.inputs = integer(attributes, "in_features");
  shape.outputs = integer(attributes, "out_features");
  return shape;
}

class Linear final : public Operation {
 public:
  explicit Linear(const Attributes& attributes)
      : Operation(attributes, shape_of(attributes), {}, 1) {
    const InPlaceShape shape = shape_of(attributes);
    add_input({"x", activations(), {kTokens, shape.inputs}});
    add_weight("", {}, shape.outputs, shape.inputs);
  }

  int x() const override { return 0; }
  int last_codes() const override { return 1; }

  size_t workspace_bytes(int64_t tokens) const override { return layer().workspace_bytes(tokens); }

  void run(int64_t tokens, const Buffers& buffers) const override {
    const InPlaceWeight weight = weight_at(buffers.inputs + last_codes());
    Call call = call_of(tokens, buffers);
    call.weight = &weight;
    layer().run(call);
  }
};

}  // namespace

const OperationKind& linear_kind() {
  static const OperationKind kind{
      "Nvfp4LinearPlugin",
      {{"in_features", 0}, {"out_features", 0}, {"io_dtype", 1}, {"precision", "a16"}},
      [](const Attributes& attributes) -> std::shared_ptr<const Operation> {
        return std::make_shared<Linear>(attributes);
      }};
  return kind;
}

}  // namespace anyfp4::tensorrt
