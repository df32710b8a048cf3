#include "harness/exported.h"

namespace anyfp4::core {

LayerSpec exportable(Synthetic& random, int64_t inputs, int64_t outputs, int64_t experts,
                     ActivationKind activation) {
  const WeightShape shape{Format::kNvfp4, 16, outputs, inputs};
  if (experts == 0) return random.linear(shape);
  LayerSpec spec = random.moe(shape, experts, activation);
  for (int64_t e = 0; e < experts; ++e) {
    spec.parts.front().experts[e].global_scale = spec.parts.back().experts[e].global_scale;
  }
  return spec;
}

Exported::Exported(const LayerSpec& spec, const Backend& backend, bool in_halves)
    : spec_{.inputs = spec.inputs(),
            .outputs = spec.parts.front().shape.rows,
            .experts = spec.down ? std::ssize(spec.down->experts) : 0,
            .in_halves = in_halves,
            .moe = spec.moe,
            .precision = spec.precision},
      first_(add(spec.parts, backend)) {
  if (spec.down) down_ = add({&*spec.down, 1}, backend);
}

void Exported::lend_to(Call& call) const {
  call.weight = first_;
  call.down_weight = down_;
}

// `parts` is {up} or {gate, up}.
InPlaceWeight Exported::add(std::span<const Weight> parts, const Backend& backend) {
  const auto [format, block, rows, columns] = fused_shape(parts);
  const int64_t experts = std::ssize(parts.back().experts);
  const int64_t run = parts.size() == 1 || spec_.in_halves ? parts.back().shape.rows : 64;
  const int64_t row_tiles = ceil_div(rows, 128);
  std::vector<uint8_t> codes;
  codes.reserve(experts * rows * columns / 2);
  // What pads the last tile must not matter, so it is NaN.
  std::vector<uint8_t> scales(experts * row_tiles * (columns / 64) * 512, 0x7F);
  std::vector<float> global_scales;
  for (int64_t e = 0; e < experts; ++e) {
    global_scales.push_back(parts.back().experts[e].global_scale);
    for (int64_t r = 0; r < rows; ++r) {
      const Matrix& matrix = (r / run % 2 == 0 ? parts.back() : parts.front()).experts[e];
      const int64_t source = r / (2 * run) * run + r % run;
      const uint8_t* row = &matrix.codes.at(source, 0);
      codes.insert(codes.end(), row, row + columns / 2);
      for (int64_t c = 0; c < columns / block; ++c) {
        const int64_t tile = (e * row_tiles + r / 128) * (columns / 64) + c / 4;
        scales[((tile * 32 + r % 32) * 4 + r % 128 / 32) * 4 + c % 4] = matrix.scales.at(source, c);
      }
    }
  }
  const auto keep = [&](Memory memory) { return arrays_.emplace_back(std::move(memory)).get(); };
  return {keep(upload_bytes<uint8_t>(backend, codes)), keep(upload_bytes<uint8_t>(backend, scales)),
          reinterpret_cast<const float*>(keep(upload(backend, global_scales, Dtype::kFp32)))};
}

}  // namespace anyfp4::core
