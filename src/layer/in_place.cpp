#include "layer/in_place.h"

#include "layer/arrays.h"
#include "layer/storage.h"

namespace anyfp4::core {
namespace {

// `rows` are those of the gate and of the up, if it has a run of either.
Projection projection_of(int64_t rows, int64_t columns, int64_t experts, int64_t gate_run) {
  const bool gated = gate_run != 0;
  WeightShape shape{Format::kNvfp4, 16, rows, columns};
  validate(shape, "weights in place");
  // Kernels copy whole tiles, and there is no padding to copy.
  require(rows % kStripRows == 0 && columns % 64 == 0 && (!gated || rows % 64 == 0),
          "weights are read in place in tiles of {} x 64, which {} x {} is not made of",
          gated ? 64 : kStripRows, rows, columns);
  if (gated) shape.rows *= 2;
  packed_bytes(Layout::kBlackwell, shape, experts);  // refuses sizes that overflow
  // Kernels keep the distance from a gate row to its up row in 32 bits, as a count of chunks.
  require(gate_run * (columns / kChunkColumns) <= INT32_MAX, "experts of {}x{} are too large", rows,
          columns);

  const Geometry geometry{static_cast<int>(shape.rows), static_cast<int>(columns), shape.block};
  const Packed packed{.geometry = geometry,
                      .expert_bytes = geometry.code_bytes(),
                      .layout = Layout::kBlackwell,
                      .scale_code = ScaleCode::kE4M3,
                      .expert_scale_bytes = round_up(shape.rows, BlackwellLayout::kRowMultiple) *
                                            (columns / shape.block),
                      .gate_run = static_cast<int>(gate_run)};
  return {.packed = packed, .shape = shape};
}

}  // namespace

Projection first_in_place(const InPlaceSpec& spec) {
  const bool gated = spec.experts > 0 && spec.moe.activation.gated();
  const int64_t run = spec.in_halves ? spec.outputs : kShortRun;
  return projection_of(spec.outputs, spec.inputs, spec.experts, gated ? run : 0);
}

Projection down_in_place(const InPlaceSpec& spec) {
  return projection_of(spec.inputs, spec.outputs, spec.experts, 0);
}

void validate(const InPlaceWeight& weight, const char* name) {
  try {
    require_array("codes", weight.codes, 16);
    require_array("scales", weight.scales, 16);
    require_array("global_scale", weight.global_scale, sizeof(float));
  } catch (const Error& error) {
    fail(error.status(), "{}->{}", name, error.what());
  }
}

Packed pointing_at(const InPlaceWeight& weight, Packed packed) {
  packed.data = static_cast<uint8_t*>(const_cast<void*>(weight.codes));  // Only packing writes.
  packed.scales = static_cast<const uint8_t*>(weight.scales);
  packed.expert_scales = weight.global_scale;
  return packed;
}

}  // namespace anyfp4::core
