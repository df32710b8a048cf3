#include "layer/projection.h"

#include <algorithm>
#include <climits>

#include "base/error.h"

namespace anyfp4::core {
namespace {

template <typename Predicate>
bool any_matrix(std::span<const Weight> parts, Predicate predicate) {
  return std::any_of(parts.begin(), parts.end(), [&](const Weight& part) {
    return std::any_of(part.experts.begin(), part.experts.end(), predicate);
  });
}

std::vector<float> gather_pre_quant_scales(const Weight& weight, int64_t experts) {
  std::vector<float> scales(experts * weight.shape.columns, 1);
  for (int64_t expert = 0; expert < experts; ++expert) {
    const std::vector<float>& own = weight.experts[expert].pre_quant_scale;
    std::copy(own.begin(), own.end(), &scales[expert * weight.shape.columns]);
  }
  return scales;
}

}  // namespace

WeightShape fused_shape(std::span<const Weight> parts) {
  WeightShape shape = parts.front().shape;
  for (const Weight& part : parts.subspan(1)) shape.rows += part.shape.rows;
  return shape;
}

int64_t packed_bytes(Layout layout, const WeightShape& shape, int64_t experts) {
  const Geometry geometry = padded_geometry(layout, shape.rows, shape.columns, shape.block);
  int64_t bytes = 0;
  require(!__builtin_mul_overflow(geometry.bytes() + geometry.rows * int64_t{sizeof(float)},
                                  experts, &bytes) &&
              bytes < INT64_MAX / 4 && experts <= kMaxExperts,
          "{} experts of {}x{} are too large", experts, shape.rows, shape.columns);
  return bytes;
}

Projection pack_projection(const Backend& backend, Layout layout, std::span<const Weight> parts,
                           Role role) {
  Projection result;
  const WeightShape& shape = result.shape = fused_shape(parts);
  const int64_t experts = std::ssize(parts.front().experts);
  const int64_t weight_bytes = packed_bytes(layout, shape, experts);

  result.static_fp8_scale = static_scale(parts, InputFormat::kFp8);
  result.static_fp4_scale = static_scale(parts, InputFormat::kNvfp4);

  Packed& packed = result.packed;
  packed.layout = layout;
  packed.scale_code = scale_code(shape.format, layout);
  packed.geometry = padded_geometry(layout, shape.rows, shape.columns, shape.block);
  packed.expert_bytes = packed.geometry.bytes();

  std::vector<float> bias;
  if (any_matrix(parts, [](const Matrix& m) { return !m.bias.empty(); })) {
    bias.resize(experts * packed.geometry.rows);
  }
  std::vector<float> input_scales;
  if (any_matrix(parts, [](const Matrix& m) { return !m.pre_quant_scale.empty(); })) {
    input_scales = gather_pre_quant_scales(parts.front(), role == Role::kDown ? experts : 1);
  }

  // One allocation: codes and scales, row scales, bias, pre_quant_scale. Zero is right for padding.
  result.bytes = weight_bytes + (bias.size() + input_scales.size()) * sizeof(float);
  result.memory = backend.allocate(result.bytes);
  backend.fill(result.memory.get(), 0, result.bytes);
  packed.data = result.memory.get();
  packed.scales = packed.data + packed.geometry.code_bytes();
  packed.expert_scale_bytes = packed.expert_bytes;
  packed.row_scales = reinterpret_cast<float*>(packed.data + experts * packed.expert_bytes);

  std::vector<PackJob> jobs;
  std::vector<const Matrix*> sources;
  int first_row = 0;
  for (const Weight& part : parts) {
    for (int expert = 0; expert < experts; ++expert) {
      const Matrix& matrix = part.experts[expert];
      const PackJob& job = jobs.emplace_back(PackJob{.shape = part.shape,
                                                     .codes = matrix.codes,
                                                     .scales = matrix.scales,
                                                     .high_nibble_first = part.high_nibble_first,
                                                     .global_scale = matrix.global_scale,
                                                     .target = packed,
                                                     .expert = expert,
                                                     .first_row = first_row,
                                                     .gated = role == Role::kGatedInput,
                                                     .up = first_row > 0});
      sources.push_back(&matrix);
      for (int row = 0; row < std::ssize(matrix.bias); ++row) {
        bias[packed.row_index(expert, job.target_row(row))] = matrix.bias[row];
      }
    }
    first_row += static_cast<int>(part.shape.rows);
  }

  const std::vector<PackReport> reports = backend.pack(jobs);
  for (size_t i = 0; i < reports.size(); ++i) {
    require(reports[i].illegal_row == INT_MAX, "{}: row {} has a block scale that is {}",
            sources[i]->name, reports[i].illegal_row,
            shape.format == Format::kNvfp4 ? "NaN or negative" : "NaN");
    result.scale_span = std::max(result.scale_span, reports[i].scale_span);
  }

  auto* tail = reinterpret_cast<float*>(packed.data + weight_bytes);
  const auto append = [&](const std::vector<float>& values) -> float* {
    if (values.empty()) return nullptr;
    backend.copy(tail, values.data(), values.size() * sizeof(float));
    return std::exchange(tail, tail + values.size());
  };
  packed.bias = append(bias);
  result.pre_quant_scale = append(input_scales);
  backend.prepare(packed);
  return result;
}

}  // namespace anyfp4::core
