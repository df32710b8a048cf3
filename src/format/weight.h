// A layer as a caller or a checkpoint describes it, before packing. Codes and scales are views.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "format/activation.h"
#include "format/types.h"

namespace anyfp4::core {

// Padded sizes, and a tile more, must fit in an int. Offsets are always 64-bit.
constexpr int64_t kMaxDimension = int64_t{1} << 30;
constexpr int64_t kMaxExperts = int64_t{1} << 20;

// Two strides let checkpoints that interleave or transpose their experts be read in place. Where
// they do both, neither is 1.
struct ByteMatrix {
  const uint8_t* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  constexpr const uint8_t& at(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
};

// One matrix: W = code x block scale x global scale.
struct Matrix {
  std::string name;   // for error messages
  ByteMatrix codes;   // [rows, columns / 2]
  ByteMatrix scales;  // [rows, columns / block]
  float global_scale = 1;
  // Static activation scales, as found: calibration leaves some absent, zero or subnormal.
  std::optional<float> input_scale;
  std::optional<float> input_scale_fp8;
  std::vector<float> pre_quant_scale;  // [columns], or empty
  std::vector<float> bias;             // [rows], or empty
};

struct WeightShape {
  Format format = Format::kNvfp4;
  int block = 16;
  int64_t rows = 0;
  int64_t columns = 0;

  bool operator==(const WeightShape&) const = default;
  int64_t stored_bytes() const { return rows * (columns / 2 + columns / block); }
};

// A projection: one matrix for each expert, or just one.
struct Weight {
  WeightShape shape;
  bool high_nibble_first = false;
  std::vector<Matrix> experts;
};

struct MoeOptions {
  Activation activation;
  bool weights_on_input = false;
  float routed_scale = 1;
};

struct LayerSpec {
  std::vector<Weight> parts;   // linear: fused along N. MoE: gate and up, or up alone
  std::optional<Weight> down;  // present in an MoE layer
  MoeOptions moe;
  Precision precision = Precision::kA16;
  size_t workspace_limit = 0;  // 0 for none
  bool batch_invariant = false;
  bool atomic_sum = false;     // is allowed; see Arithmetic
  bool activates = false;      // a linear layer that ends in moe.activation, with an MoE's parts
  std::vector<Weight> shared;  // an MoE's shared expert: [gate], up and down, of any width

  bool gated() const { return (down || activates) && moe.activation.gated(); }
  int64_t inputs() const { return parts.front().shape.columns; }
  int64_t outputs() const;

  // A shared expert runs as this many of the routed experts' width, which every token takes.
  int64_t shared_pieces() const;
};

// One of those, for spec.shared[part]. The last may be narrower, and the first has the down bias.
Weight shared_piece(const LayerSpec& spec, size_t part, int64_t piece);

// 0 for a static scale that can't be used.
float usable_scale(std::optional<float> scale);

// The one static scale for an input that these weights share: the largest that calibration gave any
// of them, or 0 if it gave none.
float static_scale(std::span<const Weight> parts, InputFormat input);

void validate(const WeightShape& shape, const std::string& name);

// A linear layer has 0.
void validate_experts(int64_t experts, const std::string& name);

void validate(const MoeOptions& options);

// Checks everything but the scale bytes, which packing reads on the device.
void validate(const LayerSpec& spec);

}  // namespace anyfp4::core
