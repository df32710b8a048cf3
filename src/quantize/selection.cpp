#include "quantize/selection.h"

#include "checkpoint/activations.h"
#include "checkpoint/dialects.h"
#include "quantize/roles.h"

namespace anyfp4::core {
namespace {

// std::regex recurses over its text.
constexpr size_t kLongestName = 512;

bool is_cache_scale(const std::string& name) {
  static const std::set<std::string> names = {"k_scale", "v_scale",    "kv_scale",
                                              "q_scale", "prob_scale", "output_scale"};
  return names.contains(name.substr(name.rfind('.') + 1));
}

std::string layer_of(const std::string& module) {
  if (const auto expert = parse_expert_name(module)) return expert->container;
  return parent_of(module).ends_with(".experts") ? parent_of(module) : module;
}

class Selector {
 public:
  Selector(const Tensors& tensors, const Config& config, Format format, Filter& filter)
      : tensors_(&tensors),
        config_(&config),
        filter_(&filter),
        format_(format),
        layers_(config.size_or({"num_hidden_layers"}, 0)),
        conv1d_(has_conv1d_layers(tensors)) {}

  void add(const Tensor& tensor) {
    const bool matrix = tensor.shape.size() == 2 && tensor.name.ends_with(".weight");
    const auto axes = std::ranges::count_if(tensor.shape, [](int64_t size) { return size != 1; });
    if (!matrix && axes < 2) return;
    if (tensor.name.size() > kLongestName) refuse(tensor, "its name is too long");
    if (const auto stack = parse_stack_name(tensor)) return add_stack(tensor, *stack);
    if (matrix) return add_matrix(tensor);
    if (tensor.dtype.starts_with("F8_E4") || tensor.dtype.starts_with("F8_E5")) read(tensor);
    filter_->reason_to_leave(tensor.name);
    others_.push_back(&tensor);
  }

  Selection finish() && {
    std::map<std::string, int64_t> experts;
    for (const auto& [source, target] : result_.targets) {
      const auto name = parse_expert_name(target.name);
      if (!name && !target.stacked) continue;
      int64_t& count = experts[layer_of(target.name)];
      count = std::max(count, name ? name->expert + 1 : std::ssize(target.matrices));
    }
    for (const auto& [container, count] : experts) check_experts(container, count);
    // An MoE layer is FP4 as a whole or not at all.
    std::erase_if(result_.targets, [&](const auto& target) {
      return result_.left.contains(layer_of(target.second.name));
    });
    for (const auto& [source, target] : result_.targets) {
      result_.widened.erase(source);
      if (target.bias.source != nullptr) result_.dropped.insert(&target.bias.source->tensor());
    }
    for (const Tensor* tensor : others_) {
      if (result_.dropped.contains(tensor) || tensor->name.ends_with("_proj_bias")) continue;
      result_.left_tensors[tensor->name] =
          is_beside_language_model(tensor->name, layers_) ? "not part of the language model itself"
          : tensor->shape.size() == 3 && tensor->shape[0] == config_->experts()
              ? "experts in a layout that is not supported"
              : "not a linear layer's weights";
    }
    return std::move(result_);
  }

 private:
  const FloatWeights& read(const Tensor& tensor) {
    const FloatWeights& weights = result_.sources.emplace_back(tensor, *tensors_, *config_);
    if (tensor.is_float()) return weights;
    result_.widened[&tensor] = &weights;
    for (const Tensor* own : scales_of_fp8(tensor, *tensors_)) result_.dropped.insert(own);
    return weights;
  }

  bool is_left(const std::string& module, const Tensor& tensor, int64_t columns) {
    const char* unwanted = filter_->reason_to_leave(module);
    const char* reason = reason_in_name(module, layers_);
    if (reason != nullptr || unwanted != nullptr) {
      result_.left[layer_of(module)] = reason != nullptr ? reason : unwanted;
    } else if (tensor.elements == 0 || columns % usual_block(format_) != 0) {
      result_.left[layer_of(module)] =
          fmt::format("its inputs are not whole blocks of {}", usual_block(format_));
    }
    return result_.left.contains(layer_of(module));
  }

  // Leaves those that a reader would refuse.
  void check_experts(const std::string& container, int64_t count) {
    try {
      // Fewer are a sign of damage, which is refused.
      if (const int64_t declared = config_->experts(); declared != 0 && count > declared) {
        refuse(config_->path(), "it has {} experts, where config.json says {}", count, declared);
      }
      moe_options(*config_, container);
      config_->top_k();
    } catch (const Error& error) {
      const std::string_view cause = error.what();
      result_.left.try_emplace(container, cause.substr(config_->path().string().size() + 2));
    }
  }

  void add_target(const Tensor& source, Target target) {
    target.scale_group = scale_group_of(target.name);
    result_.targets.emplace(&source, std::move(target));
  }

  static FloatMatrix matrix_of(const FloatWeights& weights, int64_t index, bool transposed) {
    const std::vector<int64_t>& shape = weights.tensor().shape;
    const int64_t outer = shape[shape.size() - 2];
    const int64_t inner = shape.back();
    const int64_t first = index * outer * inner;
    return transposed ? FloatMatrix{&weights, first, inner, outer, 1, inner}
                      : FloatMatrix{&weights, first, outer, inner, inner, 1};
  }

  void add_matrix(const Tensor& tensor) {
    const std::string module = parent_of(tensor.name);
    const FloatMatrix matrix = matrix_of(read(tensor), 0, conv1d_ && is_named_as_conv1d(module));
    if (!is_left(module, tensor, matrix.columns)) add_target(tensor, {module, {matrix}});
  }

  // Model Optimizer keeps Llama-4's and gpt-oss's stacks whole. All others get a module for each
  // expert.
  void add_stack(const Tensor& tensor, const StackName& name) {
    const FloatWeights& weights = read(tensor);
    const bool transposed = is_transposed(name, *tensors_, *config_);
    const int64_t rows = tensor.shape[transposed ? 2 : 1];
    if (is_left(name.container + "." + name.projection, tensor, tensor.shape[transposed ? 1 : 2])) {
      return;
    }
    const bool gated = name.projection == "gate_up_proj";
    if (gated && rows % 2 != 0) refuse(tensor, "gate and up can't share an odd number of rows");
    const Tensor* bias = tensors_->find(tensor.name + "_bias");
    if (bias != nullptr && (!bias->is_float() || bias->elements != tensor.shape[0] * rows)) {
      refuse(*bias, "{} is not a bias for {}", bias->description(), tensor.description());
    }

    Target whole{.name = tensor.name, .stacked = true};
    for (int64_t expert = 0; expert < tensor.shape[0]; ++expert) {
      whole.matrices.push_back(matrix_of(weights, expert, transposed));
    }
    const std::string type = config_->model_type();
    if (stores_transposed(type) && format_ == Format::kNvfp4) {
      return add_target(tensor, whole);
    }

    const FloatWeights* biases = bias != nullptr ? &read(*bias) : nullptr;
    const int64_t parts = gated ? 2 : 1;
    const int64_t step = type == "gpt_oss" ? parts : 1;  // whose gate and up rows alternate
    for (int64_t i = 0; i < parts * tensor.shape[0]; ++i) {
      const int64_t expert = i / parts;
      const int64_t first_row = i % parts * (step > 1 ? 1 : rows / parts);
      FloatMatrix matrix = whole.matrices[expert];
      matrix.first += first_row * matrix.row_stride;
      matrix.rows /= parts;
      matrix.row_stride *= step;
      const std::string projection = !gated       ? name.projection
                                     : i % 2 == 0 ? "gate_proj"
                                                  : "up_proj";
      add_target(tensor, {.name = fmt::format("{}.{}.{}", name.container, expert, projection),
                          .matrices = {matrix},
                          .bias = {biases, expert * rows + first_row, 1, matrix.rows, 0, step}});
    }
  }

  const Tensors* tensors_;
  const Config* config_;
  Filter* filter_;
  Format format_;
  int64_t layers_;
  bool conv1d_;
  std::vector<const Tensor*> others_;
  Selection result_;
};

}  // namespace

Selection select_targets(const Tensors& tensors, const Config& config, Format format,
                         Filter filter) {
  Selector selector(tensors, config, format, filter);
  for (const auto& [name, tensor] : tensors.all()) selector.add(tensor);
  filter.require_all_matched();
  Selection selection = std::move(selector).finish();
  // The output declares no quantized KV cache.
  for (const auto& [name, tensor] : tensors.all()) {
    if (is_cache_scale(name) && declares_quantization(config)) selection.dropped.insert(&tensor);
  }
  return selection;
}

}  // namespace anyfp4::core
