#include "checkpoint/scanner.h"

#include <algorithm>

#include "checkpoint/limits.h"

namespace anyfp4::core {
namespace {

Module every_other_row(Module module, int first) {
  for (ByteMatrix* bytes : {&module.codes, &module.scales}) {
    bytes->data += first * bytes->row_stride;
    bytes->row_stride *= 2;
  }
  module.bias.first += first;
  module.bias.step = 2;
  module.shape.rows /= 2;
  return module;
}

Module half_of_rows(Module module, int half) {
  module.shape.rows /= 2;
  for (ByteMatrix* bytes : {&module.codes, &module.scales}) {
    bytes->data += half * module.shape.rows * bytes->row_stride;
  }
  module.bias.first += half * module.shape.rows;
  return module;
}

}  // namespace

const Tensor& Scanner::need(const Tensor& owner, const std::string& name) {
  const Tensor* tensor = peek(name);
  if (tensor == nullptr) refuse(owner, "its scale tensor {} is missing", name);
  claimed_.insert({&owner, tensor});
  return *tensor;
}

Floats Scanner::floats(const std::string& name, std::initializer_list<int64_t> counts) {
  const Tensor* tensor = peek(name);
  if (tensor == nullptr) return {};
  if (!tensor->is_float() || std::count(counts.begin(), counts.end(), tensor->elements) == 0) {
    refuse(*tensor, "expected {} value(s) in BF16, F16 or F32, but it is {}", *counts.begin(),
           tensor->description());
  }
  claimed_.insert(tensor);
  return {tensor};
}

Floats Scanner::need_floats(const Tensor& owner, const std::string& name,
                            std::initializer_list<int64_t> counts) {
  return floats(need(owner, name).name, counts);
}

Module& Scanner::add(const std::string& name, const Module& module) {
  const auto [place, added] = modules_.try_emplace(name, module);
  if (!added) refuse(*module.origin, "{} is also stored in {}", name, place->second.origin->name);
  return place->second;
}

Module& Scanner::add_matrix(const std::string& name, const Tensor& codes, const Tensor& scales) {
  if (codes.shape.size() < 2 || scales.shape.size() != codes.shape.size() ||
      !std::equal(codes.shape.begin(), codes.shape.end() - 1, scales.shape.begin())) {
    refuse(scales, "{} doesn't match the codes, which are {}; expected [N, K/block] and [N, K/2]",
           scales.description(), codes.description());
  }
  const int64_t rows = codes.elements / std::max<int64_t>(codes.shape.back(), 1);
  // A convolution's bias goes with its first axis alone, and stays a tensor.
  const bool plain = codes.shape.size() == 2;
  if (!plain) allow(name + ".bias");
  own(name);
  return add(name, {.origin = &codes,
                    .scales_origin = &scales,
                    .shape = checked_shape(scales, rows, codes.shape.back(), scales.shape.back()),
                    .codes = {codes.data, codes.shape.back()},
                    .scales = {scales.data, scales.shape.back()},
                    .bias = plain ? floats(name + ".bias", {rows}) : Floats{}});
}

void Scanner::add_stack(const std::string& container, const Stack& stack, Stacking stacking) {
  const Tensor& origin = *stack.first.origin;
  if (stack.experts == 0) refuse(origin, "it has no experts");
  if (stack.experts > kMostStackedMatrices - std::ssize(modules_)) {
    refuse(origin, "its {} experts make over {} matrices in all", stack.experts,
           kMostStackedMatrices);
  }
  const bool gated = stacking != Stacking::kDown && stacking != Stacking::kUp;
  if (gated && stack.first.shape.rows % 2 != 0) {
    refuse(origin, "gate and up can't share an odd number of rows");
  }
  own(container);
  for (int64_t expert = 0; expert < stack.experts; ++expert) {
    Module module = stack.first;
    module.codes.data += expert * stack.code_bytes;
    module.scales.data += expert * stack.scale_bytes;
    module.bias.first = expert * module.shape.rows;
    for (Floats* scalar : {&module.global_scale, &module.input_scale}) {
      if (scalar->tensor != nullptr)
        scalar->first = expert * (scalar->tensor->elements / stack.experts);
    }
    const std::string prefix = fmt::format("{}.{}.", container, expert);
    if (!gated) {
      add(prefix + (stacking == Stacking::kDown ? "down_proj" : "up_proj"), module);
    } else {
      const auto part = stacking == Stacking::kAlternating ? every_other_row : half_of_rows;
      add(prefix + "gate_proj", part(module, 0));
      // [experts, 2] has a scale for the gate and one for the up.
      const Tensor* scale = module.global_scale.tensor;
      if (scale != nullptr && scale->elements == 2 * stack.experts) ++module.global_scale.first;
      add(prefix + "up_proj", part(module, 1));
    }
  }
}

void Scanner::check_stray(const Tensor& tensor) const {
  if (allowed_.contains(&tensor)) return;
  for (std::string prefix = parent_of(tensor.name); !prefix.empty(); prefix = parent_of(prefix)) {
    if (owned_.contains(prefix)) {
      refuse(tensor, "this tensor is not understood, and ignoring it could change the result of {}",
             prefix);
    }
  }
}

std::optional<Format> format_of_scales(const Tensor& scales) {
  if (scales.dtype == "F8_E4M3") return Format::kNvfp4;
  if (scales.dtype == "U8" || scales.dtype == "F8_E8M0") return Format::kMxfp4;
  return {};
}

WeightShape checked_shape(const Tensor& scales, int64_t rows, int64_t code_bytes,
                          int64_t scale_bytes) {
  const std::optional<Format> format = format_of_scales(scales);
  if (!format) refuse(scales, "block scales must be E4M3 or E8M0, not {}", scales.dtype);
  if (rows == 0 || scale_bytes == 0 ||
      (code_bytes != 8 * scale_bytes && code_bytes != 16 * scale_bytes)) {
    refuse(scales, "{} is not one scale to each 16 or 32 of a row's {} weights",
           scales.description(), 2 * code_bytes);
  }
  const WeightShape shape{*format, static_cast<int>(2 * code_bytes / scale_bytes), rows,
                          2 * code_bytes};
  blaming(scales.file->path(), [&] { validate(shape, scales.name); });
  return shape;
}

}  // namespace anyfp4::core
