#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "checkpoint/activations.h"
#include "checkpoint/float_weights.h"
#include "checkpoint/integrity.h"
#include "format/numbers.h"

namespace anyfp4::core {
namespace {

constexpr size_t kGate = 0;
constexpr size_t kUp = 1;
constexpr size_t kDown = 2;
constexpr std::array<const char*, 3> kRoleNames = {"gate", "up", "down"};

size_t role_of(const std::string& projection, const Tensor& origin) {
  if (projection == "gate_proj" || projection == "w1") return kGate;
  if (projection == "up_proj" || projection == "w3") return kUp;
  if (projection == "down_proj" || projection == "w2") return kDown;
  refuse(origin, "an expert's projection '{}' is not understood", projection);
}

std::vector<std::string> column(const std::vector<std::array<std::string, 3>>& experts,
                                size_t role) {
  std::vector<std::string> names;
  names.reserve(experts.size());
  for (const auto& expert : experts) names.push_back(expert[role]);
  return names;
}

std::vector<float> read(const Floats& floats, int64_t count) {
  if (floats.tensor == nullptr) return {};
  return floats.tensor->floats(floats.first, count, floats.step);
}

std::optional<float> read_multiplier(const Module& module, const Floats& scalar) {
  if (scalar.tensor == nullptr) return {};
  const float value = read(scalar, 1).front();
  return module.scales_divide ? 1 / value : value;
}

// Embeddings and routers, whose weights engines read for themselves.
bool is_read_directly(const std::string& name) {
  static const std::set<std::string> names = {"embed",  "embed_tokens",   "embeddings",      "gate",
                                              "router", "tok_embeddings", "word_embeddings", "wpe",
                                              "wte"};
  return names.contains(name.substr(name.rfind('.') + 1));
}

// The tensor, the first byte within it, and the strides of rows and columns.
Report place_of(const ByteMatrix& bytes, const Tensor& tensor) {
  return {tensor.name, bytes.data - tensor.data, bytes.row_stride, bytes.column_stride};
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder)
    : folder_(folder),
      config_(folder),
      quantization_(read_quantization(config_)),
      tensors_(folder) {
  Scanner scanner(tensors_, config_);
  for (const auto& [name, tensor] : tensors_.all()) scan_all_dialects(scanner, tensor);
  modules_ = scanner.take_modules();
  list_other_layers(scanner);
  if (modules_.empty()) refuse(folder_, "the checkpoint has no FP4 layer");
  claimed_ = scanner.take_claimed();
  list_fp4_layers();
  check_modules(modules_, tensors_, config_, quantization_);
  check_fp8_scales(tensors_);
  std::sort(layers_.begin(), layers_.end(), [](const LayerInfo& a, const LayerInfo& b) {
    return strverscmp(a.name.c_str(), b.name.c_str()) < 0;
  });
}

void Checkpoint::list_other_layers(const Scanner& scanner) {
  std::set<std::string> listed;
  for (const auto& [name, tensor] : tensors_.all()) {
    if (scanner.claimed(tensor)) continue;
    check_orphan(tensor, tensors_);
    scanner.check_stray(tensor);
    std::string module = parent_of(name);
    const bool matrix =
        tensor.shape.size() == 2 && (name.ends_with(".weight") || name.ends_with(".weight_packed"));
    const bool stack = name.ends_with(".experts.down_proj");
    if (!matrix && !stack) continue;
    // Bytes that no dialect recognized are some other quantization, unless the config says FP4.
    const bool bytes = tensor.dtype == "U8" || tensor.dtype == "I8" || tensor.dtype == "F4";
    if (bytes && quantization_.scheme_of(module)) {
      refuse(tensor,
             "it is {} and declared as FP4, but its E4M3 or E8M0 block scales ({}) are missing",
             tensor.description(), dialect() == "deepseek-v4" ? "scale" : "weight_scale");
    }
    // Otherwise an engine would take packed codes for weights.
    if (bytes && (tensors_.find(module + ".weight_scale_2") != nullptr ||
                  (tensor.dtype == "U8" && name.ends_with(".weight_packed")))) {
      refuse(tensor, "it is {}, but its E4M3 or E8M0 block scales (weight_scale) are missing",
             tensor.description());
    }
    if (const auto expert = parse_expert_name(module)) module = expert->container;
    if (listed.insert(module).second)
      layers_.push_back({.name = module, .other_type = tensor.dtype});
  }
}

void Checkpoint::list_fp4_layers() {
  int64_t room = std::ssize(modules_);  // There can't be more experts than modules.
  for (const auto& [name, module] : modules_) {
    const auto expert = parse_expert_name(name);
    if (!expert) {
      layers_.push_back({.name = name,
                         .shape = module.shape,
                         .precision = precision_of({&name, 1}),
                         .scales_input = module.pre_quant_scale.tensor != nullptr});
      continue;
    }
    std::vector<Expert>& experts = experts_[expert->container];
    if (const int64_t more = expert->expert - std::ssize(experts); more >= 0) {
      if (more >= room) {
        refuse(*module.origin, "the experts before number {} are missing", expert->expert);
      }
      room -= more + 1;
      experts.resize(expert->expert + 1);
    }
    std::string& place = experts[expert->expert][role_of(expert->projection, *module.origin)];
    if (!place.empty()) refuse(*module.origin, "{} is the same projection", place);
    place = name;
  }
  for (const auto& [name, experts] : experts_) layers_.push_back(describe_experts(name, experts));
}

LayerInfo Checkpoint::describe_experts(const std::string& name,
                                       const std::vector<Expert>& experts) const {
  LayerInfo layer{.name = name,
                  .precision = Precision::kA4,
                  .experts = std::ssize(experts),
                  .top_k = config_.top_k(),
                  .moe = moe_options(config_, name)};
  // A missing shard or a layer that is only part FP4 must not pass for a smaller layer.
  if (const int64_t declared = config_.experts(); declared != 0 && declared != layer.experts) {
    refuse(folder_, "{}: it has {} FP4 experts, but config.json says {}", name, layer.experts,
           declared);
  }
  for (const size_t role : {kUp, kDown, kGate}) {
    const std::vector<std::string> names = column(experts, role);
    const bool wanted = role != kGate || layer.moe.activation.gated();
    for (size_t expert = 0; expert < names.size(); ++expert) {
      if (names[expert].empty() == wanted) {
        refuse(folder_,
               "{}: expert {} has {} FP4 {} projection, which doesn't suit activation '{}'", name,
               expert, wanted ? "no" : "an", kRoleNames[role], name_of(layer.moe.activation.kind));
      }
      if (!wanted) continue;
      const Module& module = modules_.at(names[expert]);
      const std::string& model = experts.front()[role == kDown ? kDown : kUp];
      if (module.shape != modules_.at(model).shape) {
        refuse(*module.origin, "its format or shape differs from that of {}", model);
      }
    }
    if (wanted) layer.precision = std::min(layer.precision, precision_of(names));
  }
  const Module& up = modules_.at(experts.front()[kUp]);
  layer.shape = up.shape;
  layer.down = modules_.at(experts.front()[kDown]).shape;
  if (layer.shape.rows != layer.down.columns || layer.shape.columns != layer.down.rows) {
    refuse(*up.origin, "it is {}x{}, but {} is {}x{}", layer.shape.rows, layer.shape.columns,
           experts.front()[kDown], layer.down.rows, layer.down.columns);
  }
  layer.scales_input = up.pre_quant_scale.tensor != nullptr;
  return layer;
}

// Of one projection. Its experts are declared alike, and calibration may have missed some.
Precision Checkpoint::precision_of(std::span<const std::string> modules) const {
  const std::optional<Scheme> scheme = quantization_.scheme_of(modules.front());
  if (!scheme) return Precision::kA16;
  const bool calibrated = std::any_of(modules.begin(), modules.end(), [&](const auto& name) {
    return modules_.at(name).input_scale.tensor != nullptr;
  });
  return scheme->precision_with(calibrated);
}

Weight Checkpoint::read_weight(std::span<const std::string> modules) const {
  Weight weight{.shape = modules_.at(modules.front()).shape};
  const bool fp8_inputs = precision_of(modules) == Precision::kA8;
  for (const std::string& name : modules) {
    const Module& module = modules_.at(name);
    const std::optional<float> input_scale = quantization_.static_input_scales
                                                 ? read_multiplier(module, module.input_scale)
                                                 : std::nullopt;
    weight.experts.push_back(
        {.name = fmt::format("{} in {}", name, module.origin->file->path().filename().string()),
         .codes = module.codes,
         .scales = module.scales,
         .global_scale = read_multiplier(module, module.global_scale).value_or(1),
         .input_scale = fp8_inputs ? std::nullopt : input_scale,
         .input_scale_fp8 = fp8_inputs ? input_scale : std::nullopt,
         .pre_quant_scale = read(module.pre_quant_scale, module.shape.columns),
         .bias = read(module.bias, module.shape.rows)});
  }
  return weight;
}

Weight Checkpoint::weight(const std::string& name) const {
  if (!modules_.contains(name)) refuse_name(name, "a linear");
  return read_weight({&name, 1});
}

void Checkpoint::dequantize(const std::string& name, Dtype dtype, void* out) const {
  require(dtype <= Dtype::kFp32, "weights are floating point, not {}", name_of(dtype));
  if (const Tensor* tensor = tensors_.find(name); tensor != nullptr && is_fp8_weight(*tensor)) {
    return FloatWeights(*tensor, tensors_, config_).expand(0, tensor->elements, dtype, out);
  }
  const LayerSpec spec{.parts = {weight(name)}};
  blaming(folder_, [&] { validate(spec); });
  const WeightShape& shape = spec.parts[0].shape;
  const Matrix& matrix = spec.parts[0].experts[0];
  for (int64_t row = 0; row < shape.rows; ++row) {
    for (int64_t first = 0; first < shape.columns; first += shape.block) {
      const uint8_t byte = matrix.scales.at(row, first / shape.block);
      if (!is_legal_scale(shape.format, byte)) {
        refuse(folder_, "{}: row {} has a block scale that is NaN or negative", matrix.name, row);
      }
      const float scale = scale_value(shape.format, byte);
      for (int64_t k = first; k < first + shape.block; ++k) {
        const float value =
            e2m1_value(matrix.codes.at(row, k / 2) >> k % 2 * 4 & 15) * scale * matrix.global_scale;
        store_float(out, dtype, row * shape.columns + k,
                    matrix.pre_quant_scale.empty() ? value : value * matrix.pre_quant_scale[k]);
      }
    }
  }
}

void Checkpoint::release_files_of(const LayerSpec& spec) const {
  std::set<const void*> read;
  const auto add = [&](const Weight& weight) {
    for (const Matrix& matrix : weight.experts)
      read.insert({matrix.codes.data, matrix.scales.data});
  };
  std::for_each(spec.parts.begin(), spec.parts.end(), add);
  if (spec.down) add(*spec.down);
  for (const MappedFile& file : tensors_.files()) {
    const char* first = file.bytes().data();
    if (read.lower_bound(first) != read.lower_bound(first + file.bytes().size())) {
      file.release_pages();
    }
  }
}

Report Checkpoint::contents() const {
  Report matrices = Report::array();
  for (const auto& [name, module] : modules_) {
    Report& entry =
        matrices.emplace_back(Report{{"name", name},
                                     {"tensor", module.origin->name},
                                     {"codes", place_of(module.codes, *module.origin)},
                                     {"scales", place_of(module.scales, *module.scales_origin)}});
    if (module.bias.tensor != nullptr) entry["bias"] = module.bias.tensor->name;
    if (const auto expert = parse_expert_name(name)) {
      entry.update({{"layer", expert->container},
                    {"expert", expert->expert},
                    {"projection", expert->projection},
                    {"role", kRoleNames[role_of(expert->projection, *module.origin)]}});
      continue;
    }
    std::vector<int64_t> shape = module.origin->shape;
    shape.back() *= 2;
    entry.update({{"shape", shape}, {"linear", shape.size() == 2 && !is_read_directly(name)}});
  }
  Report fp8 = Report::array();
  for (const Tensor* tensor : other_tensors()) {
    if (!is_fp8_weight(*tensor)) continue;
    Report scales = Report::array();
    for (const Tensor* own : scales_of_fp8(*tensor, tensors_)) scales.push_back(own->name);
    fp8.push_back({{"tensor", tensor->name}, {"shape", tensor->shape}, {"scales", scales}});
  }
  const auto is_other = [&](const Tensor& tensor) { return !claimed_.contains(&tensor); };
  return {{"matrices", matrices}, {"files", tensors_.by_file(is_other)}, {"fp8", fp8}};
}

std::vector<const Tensor*> Checkpoint::other_tensors() const {
  std::vector<const Tensor*> others;
  for (const auto& [name, tensor] : tensors_.all()) {
    if (!claimed_.contains(&tensor)) others.push_back(&tensor);
  }
  return others;
}

void Checkpoint::refuse_name(const std::string& name, const char* wanted) const {
  for (const LayerInfo& layer : layers_) {
    if (layer.name != name) continue;
    if (!layer.is_fp4()) refuse(folder_, "{}: this layer is {}, not FP4", name, layer.other_type);
    refuse(folder_, "{}: this is not {} layer", name, wanted);
  }
  refuse(folder_, "{}: there is no such layer", name);
}

LayerSpec Checkpoint::linear(std::span<const std::string> names) const {
  require(!names.empty(), "a linear layer needs at least one name");
  LayerSpec spec{.precision = Precision::kA4};
  for (const std::string& name : names) {
    if (!modules_.contains(name)) refuse_name(name, "a linear");
    spec.parts.push_back(read_weight({&name, 1}));
    spec.precision = std::min(spec.precision, precision_of({&name, 1}));
  }
  return spec;
}

LayerSpec Checkpoint::moe(const std::string& name) const {
  // The original gpt-oss has no "experts" in its names.
  const auto found = experts_.find(experts_.contains(name) ? name : name + ".experts");
  if (found == experts_.end()) refuse_name(name, "an MoE");
  const LayerInfo layer = describe_experts(found->first, found->second);
  LayerSpec spec{.down = read_weight(column(found->second, kDown)),
                 .moe = layer.moe,
                 .precision = layer.precision};
  if (layer.moe.activation.gated()) spec.parts.push_back(read_weight(column(found->second, kGate)));
  spec.parts.push_back(read_weight(column(found->second, kUp)));
  return spec;
}

}  // namespace anyfp4::core
