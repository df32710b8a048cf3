#include "quantize/selection.h"

#include <regex>

#include "checkpoint/scanner.h"

namespace anyfp4::core {
namespace {

// std::regex recurses over its text.
constexpr size_t kLongestName = 512;

bool has(const std::string& name, const std::regex& pattern) {
  return std::regex_search(name, pattern);
}

bool is_stack(const Tensor& tensor) {
  return tensor.shape.size() == 3 && parent_of(tensor.name).ends_with(".experts") &&
         tensor.name.ends_with("_proj");
}

// The file doesn't say which matrices belong to linear layers, so only those with a known name do.
const char* reason_in_name(const std::string& module, int64_t layers) {
  static const std::regex embedding(R"((^|[._])(embed\w*|wte|wpe|lm_head|head)$)");
  static const std::regex router(R"((^|\.)(router|gate|shared_expert_gate)(\.|$))");
  static const std::regex decay(R"(\.in_proj_(a|b|ba)$)");
  static const std::regex other_model(R"((^|\.)(vis(ion|ual)|audio|multi_?modal|mm_|mtp))");
  static const std::regex layer_number(R"((?:^|\.)layers\.(\d{1,9})\.)");
  // GPT-2's c_proj is stored transposed.
  static const std::regex linear(R"(\.((?!c_proj)\w*_proj(_\w+)?|w[123]|fc[12])$)");
  std::smatch number;
  if (has(module, other_model) || (layers > 0 && std::regex_search(module, number, layer_number) &&
                                   std::stoll(number[1]) >= layers)) {
    return "not part of the language model itself";
  }
  if (has(module, embedding)) return "embedding or output head";
  if (has(module, router)) return "router";
  if (has(module, decay)) return "gates of linear attention";
  return has(module, linear) ? nullptr : "not known to be a linear layer";
}

std::string scale_group_of(const std::string& module) {
  static const std::regex attention(R"(\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa|in_proj_\w+)$)");
  static const std::regex gated(R"(\.(gate_proj|up_proj|w1|w3)$)");
  if (has(module, attention)) return parent_of(module) + " attention";
  return has(module, gated) ? parent_of(module) + " gated" : module;
}

class Selector {
 public:
  Selector(const Tensors& tensors, const Config& config, Format format)
      : tensors_(&tensors),
        format_(format),
        type_(config.model_type()),
        layers_(config.size_or({"num_hidden_layers"}, 0)) {}

  void add(const Tensor& tensor) {
    const bool matrix = tensor.shape.size() == 2 && tensor.name.ends_with(".weight");
    if (!matrix && !is_stack(tensor)) return;
    if (tensor.name.size() > kLongestName) refuse(tensor, "its name is too long");
    if (!tensor.is_float()) {
      refuse(tensor, "it is {}; only BF16, F16 and F32 models can be quantized", tensor.dtype);
    }
    const std::string module = matrix ? parent_of(tensor.name) : tensor.name;
    const int64_t columns = tensor.shape[matrix || is_transposed() ? 1 : 2];
    if (const char* reason = reason_in_name(module, layers_)) {
      result_.left[layer_of(module)] = reason;
    } else if (tensor.elements == 0 || columns % usual_block(format_) != 0) {
      result_.left[layer_of(module)] =
          fmt::format("its inputs are not whole blocks of {}", usual_block(format_));
    } else if (matrix) {
      add(tensor, {module, {{&tensor, 0, tensor.shape[0], columns, columns}}});
    } else {
      add_stack(tensor);
    }
  }

  // An MoE layer is FP4 as a whole or not at all.
  Selection finish() && {
    std::erase_if(result_.targets, [&](const auto& target) {
      return result_.left.contains(layer_of(target.second.name));
    });
    for (const auto& [source, target] : result_.targets)
      result_.absorbed.insert(target.bias.tensor);
    return std::move(result_);
  }

 private:
  // These store [experts, inputs, outputs].
  bool is_transposed() const { return type_ == "gpt_oss" || type_ == "llama4"; }

  static std::string layer_of(const std::string& module) {
    if (const auto expert = parse_expert_name(module)) return expert->container;
    return parent_of(module).ends_with(".experts") ? parent_of(module) : module;
  }

  void add(const Tensor& source, Target target) {
    target.scale_group = scale_group_of(target.name);
    result_.targets.emplace(&source, std::move(target));
  }

  // Model Optimizer keeps a transposed stack as one tensor. All others get a module for each
  // expert.
  void add_stack(const Tensor& tensor) {
    const int64_t rows = tensor.shape[is_transposed() ? 2 : 1];
    const int64_t columns = tensor.shape[is_transposed() ? 1 : 2];
    const std::string container = parent_of(tensor.name);
    const bool gated = tensor.name.ends_with(".gate_up_proj");
    if (gated && rows % 2 != 0) refuse(tensor, "gate and up can't share an odd number of rows");
    const Tensor* bias = tensors_->find(tensor.name + "_bias");
    if (bias != nullptr && (!bias->is_float() || bias->elements != tensor.shape[0] * rows)) {
      refuse(*bias, "{} is not a bias for {}", bias->description(), tensor.description());
    }

    Target whole{.name = tensor.name, .stacked = true};
    for (int64_t expert = 0; expert < tensor.shape[0]; ++expert) {
      whole.matrices.push_back({&tensor, expert * rows * columns, rows, columns,
                                is_transposed() ? 1 : columns, is_transposed() ? rows : 1});
    }
    if (is_transposed() && format_ == Format::kNvfp4) return add(tensor, whole);

    const int64_t parts = gated ? 2 : 1;
    const int64_t step = type_ == "gpt_oss" ? parts : 1;  // whose gate and up rows alternate
    for (int64_t i = 0; i < parts * tensor.shape[0]; ++i) {
      const int64_t expert = i / parts;
      const int64_t first_row = i % parts * (step > 1 ? 1 : rows / parts);
      FloatMatrix matrix = whole.matrices[expert];
      matrix.first += first_row * matrix.row_stride;
      matrix.rows /= parts;
      matrix.row_stride *= step;
      const std::string projection = !gated       ? tensor.name.substr(container.size() + 1)
                                     : i % 2 == 0 ? "gate_proj"
                                                  : "up_proj";
      add(tensor, {.name = fmt::format("{}.{}.{}", container, expert, projection),
                   .matrices = {matrix},
                   .bias = {bias, expert * rows + first_row, 1, matrix.rows, 0, step}});
    }
  }

  const Tensors* tensors_;
  Format format_;
  std::string type_;
  int64_t layers_;
  Selection result_;
};

}  // namespace

Selection select_targets(const Tensors& tensors, const Config& config, Format format) {
  Selector selector(tensors, config, format);
  for (const auto& [name, tensor] : tensors.all()) selector.add(tensor);
  return std::move(selector).finish();
}

}  // namespace anyfp4::core
