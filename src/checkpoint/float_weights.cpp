#include "checkpoint/float_weights.h"

#include <array>
#include <unordered_set>

#include "checkpoint/scanner.h"
#include "format/numbers.h"

namespace anyfp4::core {
namespace {

constexpr int64_t kUsualBlock = 128;
constexpr const char* kNoScale = "it is FP8, but has no weight_scale";

// A matrix's are in its module, and a stack's have its name in front.
std::vector<const Tensor*> beside(const Tensor& weights, const Tensors& tensors,
                                  std::initializer_list<const char*> parts) {
  const std::string prefix =
      weights.name.ends_with(".weight") ? parent_of(weights.name) + "." : weights.name + "_";
  std::vector<const Tensor*> found;
  for (const char* part : parts) {
    if (const Tensor* tensor = tensors.find(prefix + part)) found.push_back(tensor);
  }
  return found;
}

// Whatever its name says, each multiplies.
std::vector<const Tensor*> weight_scales(const Tensor& weights, const Tensors& tensors) {
  return beside(weights, tensors, {"weight_scale", "weight_scale_inv", "scale", "scale_inv"});
}

bool is_e8m0(const Tensor& scales) { return format_of_scales(scales) == Format::kMxfp4; }

}  // namespace

std::vector<const Tensor*> scales_of_fp8(const Tensor& weights, const Tensors& tensors) {
  std::vector<const Tensor*> found = weight_scales(weights, tensors);
  for (const Tensor* own : beside(weights, tensors, {"input_scale", "activation_scale"})) {
    found.push_back(own);
  }
  return found;
}

void check_fp8_scales(const Tensors& tensors) {
  std::unordered_set<std::string> scaled;
  std::vector<const Tensor*> bare;
  for (const auto& [name, tensor] : tensors.all()) {
    if (!is_fp8_weight(tensor)) continue;
    if (!scales_of_fp8(tensor, tensors).empty()) scaled.insert(without_numbers(name));
    if (weight_scales(tensor, tensors).empty()) bare.push_back(&tensor);
  }
  for (const Tensor* tensor : bare) {
    if (scaled.contains(without_numbers(tensor->name))) refuse(*tensor, "{}", kNoScale);
  }
}

FloatWeights::FloatWeights(const Tensor& tensor, const Tensors& tensors, const Config& config)
    : tensor_(&tensor) {
  if (tensor.is_float()) return;
  if (!is_fp8_weight(tensor)) {
    refuse(tensor, "it is {}, but weights must be BF16, F16, F32 or F8_E4M3", tensor.dtype);
  }
  const std::vector<const Tensor*> found = weight_scales(tensor, tensors);
  if (found.empty()) refuse(tensor, "{}", kNoScale);
  if (found.size() > 1) {
    refuse(tensor, "it is FP8, but has both {} and {}", found[0]->name, found[1]->name);
  }
  for (const Tensor* other : beside(tensor, tensors, {"weight_zero_point", "pre_quant_scale"})) {
    refuse(*other, "this is not supported beside FP8 weights");
  }
  scales_ = found[0];
  find_blocks(config);
}

void FloatWeights::find_blocks(const Config& config) {
  const std::vector<int64_t>& shape = tensor_->shape;
  const Json& declared = member(config.find({"quantization_config"}), "weight_block_size");
  std::vector<int64_t> counts = scales_->shape;
  bool suits = counts.size() <= shape.size() && scales_->elements > 0 && tensor_->elements > 0 &&
               (scales_->is_float() || is_e8m0(*scales_));
  counts.resize(shape.size(), 1);
  axes_.resize(shape.size());
  int64_t stride = 1;
  int64_t scale_stride = 1;
  for (size_t back = 1; suits && back <= shape.size(); ++back) {
    const int64_t size = shape[shape.size() - back];
    const int64_t count = counts[shape.size() - back];
    const bool given = declared.is_array() && back <= declared.size() &&
                       declared[declared.size() - back].is_number_unsigned();
    const int64_t usual = given ? declared[declared.size() - back].get<int32_t>() : kUsualBlock;
    // Only the usual block may be ragged.
    const bool as_usual = usual > 0 && count == ceil_div(size, usual);
    suits = as_usual || size % count == 0;
    axes_[back - 1] = {size, stride, as_usual ? usual : size / count, scale_stride};
    stride *= size;
    scale_stride *= count;
  }
  if (!suits) {
    refuse(*scales_, "{} doesn't suit a weight of {}", scales_->description(),
           tensor_->description());
  }
}

std::vector<float> FloatWeights::scales(int64_t first, int64_t count, int64_t step) const {
  if (!is_e8m0(*scales_)) return scales_->floats(first, count, step);
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) {
    const uint8_t byte = scales_->data[first + i * step];
    values[i] = is_legal_scale(Format::kMxfp4, byte) ? scale_value(Format::kMxfp4, byte) : NAN;
  }
  return values;
}

std::vector<float> FloatWeights::floats(int64_t first, int64_t count, int64_t step) const {
  if (scales_ == nullptr) return tensor_->floats(first, count, step);
  static const auto e4m3 = [] {
    std::array<float, 256> table{};
    for (uint32_t byte = 0; byte < table.size(); ++byte) table[byte] = e4m3_value(byte);
    return table;
  }();
  int64_t first_scale = 0;
  Axis along = axes_.front();
  for (const Axis& axis : axes_) {
    first_scale += first / axis.stride % axis.size / axis.block * axis.scale_stride;
    if (axis.stride == step && axis.size > 1) along = axis;
  }
  const int64_t skipped = first / along.stride % along.size % along.block;
  std::vector<float> values(count);
  int64_t i = 0;
  int64_t end = -skipped;
  for (const float scale :
       scales(first_scale, ceil_div(skipped + count, along.block), along.scale_stride)) {
    for (end = std::min(end + along.block, count); i < end; ++i) {
      values[i] = e4m3[tensor_->data[first + i * step]] * scale;
    }
  }
  return values;
}

void FloatWeights::expand(int64_t first, int64_t count, Dtype dtype, void* out) const {
  for (int64_t i = 0; i < count;) {
    for (const float value : floats(first + i, tensor_->shape.back())) {
      if (!std::isfinite(value)) refuse(*tensor_, "it or its scale holds a NaN or an infinity");
      store_float(out, dtype, i++, value);
    }
  }
}

}  // namespace anyfp4::core
