// Routing and an MoE layer, with the inputs and attributes of TensorRT-Edge-LLM's Nvfp4MoePlugin.
// Its plugin for SM120 differs only in the order of the up and gate rows.

#include "base/error.h"
#include "base/math.h"
#include "operation.h"

namespace anyfp4::tensorrt {
namespace {

using core::require;

enum Input { kLogits = 0, kHidden = 1, kUp = 2, kDown = 5, kRouterVector = 10 };
enum Routing { kSoftmax, kSigmoidInGroups, kSoftmaxThenScale };
enum Activation { kSwiglu = 2, kRelu2 = 4, kGeglu = 5 };

InPlaceShape shape_of(const Attributes& attributes, bool in_halves) {
  InPlaceShape shape;
  shape.inputs = integer(attributes, "hidden_size");
  shape.outputs = integer(attributes, "moe_inter_size");
  shape.experts = integer(attributes, "num_experts");
  shape.in_halves = in_halves ? 1 : 0;
  require(shape.experts > 0, "num_experts must be positive, not {}", shape.experts);
  return shape;
}

// Edge-LLM numbers three more, which none of its models has.
MoeOptions options_of(const Attributes& attributes) {
  const int64_t type = integer(attributes, "activation_type");
  require(type == kSwiglu || type == kRelu2 || type == kGeglu,
          "activation_type must be 2 (SwiGLU), 4 (squared ReLU) or 5 (GeGLU), not {}", type);
  MoeOptions options;
  options.activation = type == kSwiglu ? "swiglu" : type == kRelu2 ? "relu2" : "geglu";
  return options;
}

class Moe final : public Operation {
 public:
  Moe(const Attributes& attributes, bool in_halves)
      : Operation(attributes, shape_of(attributes, in_halves), options_of(attributes),
                  integer(attributes, "top_k")),
        mode_(integer(attributes, "routing_mode")) {
    const int64_t hidden = integer(attributes, "hidden_size");
    const int64_t width = integer(attributes, "moe_inter_size");
    const int64_t experts = integer(attributes, "num_experts");
    const bool gated = integer(attributes, "activation_type") != kRelu2;
    add_input({"router_logits", Type::kFloat, {kTokens, experts}});
    add_input({"hidden_states", activations(), {kTokens, hidden}});
    add_weight("fc1_", {experts}, gated ? 2 * width : width, hidden);
    add_weight("fc2_", {experts}, hidden, width);
    // The first two go unread: each token gets a scale of its own, which clips nothing.
    for (const char* name : {"input_global_scale", "down_input_scale", "e_score_correction_bias"}) {
      add_input({name, Type::kFloat, {experts}});
    }
    read_router(attributes, experts);
  }

  int x() const override { return kHidden; }
  int last_codes() const override { return kDown; }

  size_t workspace_bytes(int64_t tokens) const override {
    return layer().workspace_bytes(tokens, router_.top_k) + 2 * choice_bytes(tokens);
  }

  void run(int64_t tokens, const Buffers& buffers) const override {
    auto* workspace = static_cast<uint8_t*>(buffers.workspace);
    RouteCall router = router_;
    router.logits = buffers.inputs[kLogits];
    (mode_ == kSoftmax           ? router.logit_bias
     : mode_ == kSigmoidInGroups ? router.correction_bias
                                 : router.expert_scale) =
        static_cast<const float*>(buffers.inputs[kRouterVector]);
    router.expert_ids = reinterpret_cast<int32_t*>(workspace);
    router.expert_weights = reinterpret_cast<float*>(workspace + choice_bytes(tokens));

    const InPlaceWeight up = weight_at(buffers.inputs + kUp);
    const InPlaceWeight down = weight_at(buffers.inputs + kDown);
    Call call = call_of(tokens, buffers);
    call.workspace = workspace + 2 * choice_bytes(tokens);
    call.route = &router;
    call.weight = &up;
    call.down_weight = &down;
    layer().run(call);
  }

 private:
  void read_router(const Attributes& attributes, int64_t experts) {
    require(mode_ >= kSoftmax && mode_ <= kSoftmaxThenScale,
            "routing_mode must be 0, 1 or 2, not {}", mode_);
    const auto count = [&](const char* name) {
      const int64_t value = integer(attributes, name);
      require(value >= 1 && value <= experts, "{} must be 1 to num_experts, not {}", name, value);
      return static_cast<int32_t>(value);
    };
    router_.device = layer().info().device;
    router_.logits_dtype = ANYFP4_FP32;
    router_.experts = count("num_experts");
    router_.top_k = count("top_k");
    // As in Edge-LLM, the other modes always normalize, and never scale.
    if (mode_ == kSigmoidInGroups) {
      router_.scoring = "sigmoid";
      router_.groups = count("n_group");
      router_.top_groups = count("topk_group");
      router_.no_normalize = integer(attributes, "norm_topk_prob") == 0 ? 1 : 0;
      router_.scale = std::get<float>(attributes.at("routed_scaling_factor"));
      require(router_.scale != 0, "routed_scaling_factor must not be 0");
    }
    route(router_);  // With no tokens, this only checks it.
  }

  // Of the ids, and of the weights.
  size_t choice_bytes(int64_t tokens) const {
    return core::round_up(tokens * router_.top_k * 4, 256);
  }

  int64_t mode_;
  RouteCall router_;
};

// The planner and the engine's profile make `backend` and `max_routed_rows` needless.
template <bool kInHalves>
OperationKind kind_named(const char* name) {
  return {name,
          {{"num_experts", 0},
           {"top_k", 0},
           {"hidden_size", 0},
           {"moe_inter_size", 0},
           {"activation_type", 0},
           {"routing_mode", 0},
           {"n_group", 1},
           {"topk_group", 1},
           {"norm_topk_prob", 1},
           {"routed_scaling_factor", 1.0F},
           {"backend", 0},
           {"max_routed_rows", 0},
           {"io_dtype", 1},
           {"precision", "a4"}},
          [](const Attributes& attributes) -> std::shared_ptr<const Operation> {
            return std::make_shared<Moe>(attributes, kInHalves);
          }};
}

}  // namespace

const OperationKind& moe_kind() {
  static const OperationKind kind = kind_named<false>("Nvfp4MoePlugin");
  return kind;
}

const OperationKind& geforce_moe_kind() {
  static const OperationKind kind = kind_named<true>("NvFP4MoEPluginGeforce");
  return kind;
}

}  // namespace anyfp4::tensorrt
