// A layer's packed weights: a few arrays, which may be the caller's, each with a row to an expert.
//
// An expert's rows hold all that is known of it, so they can move to any layer of the same form.
// The pieces of a shared expert come last.
// What kernels need to know of the whole layer is worked out from the experts' records whenever the
// arrays are bound: its span, its lean and its static scales are their largest.
#pragma once

#include <functional>

#include "layer/backend.h"
#include "layer/projection.h"

namespace anyfp4::core {

constexpr size_t kStorageAlignment = 64;

// Gives memory for rows x row_bytes, on the layer's device. Empty for the backend's own.
using Allocator = std::function<Memory(int64_t rows, size_t row_bytes)>;

WeightShape fused_shape(std::span<const Weight> parts);

// What a projection's codes and scales take.
int64_t packed_bytes(Layout layout, const WeightShape& shape, int64_t experts);

// Which of its optional values a matrix was given.
struct Extras {
  bool input_scale = false;
  bool input_scale_fp8 = false;
  bool pre_quant_scale = false;
  bool bias = false;
};

// What packed codes and scales don't tell about one matrix of one expert.
struct MatrixRecord {
  uint64_t signature = 0;   // of its shape, its format and the arrays that hold it
  uint64_t input_hash = 0;  // of its pre_quant_scale
  float global_scale = 1;
  float input_scale = 0;
  float input_scale_fp8 = 0;
  uint16_t lean = 0;
  uint8_t scale_span = 0;
  uint8_t extras = 0;  // a bit for each of Extras
};

// Contiguous arrays for one weight of all experts. Null ones are passed over. The floats are in
// host memory.
struct WeightArrays {
  uint8_t* codes = nullptr;
  uint8_t* scales = nullptr;
  float* global_scale = nullptr;
  float* input_scale = nullptr;
  float* input_scale_fp8 = nullptr;
  float* pre_quant_scale = nullptr;
  float* bias = nullptr;
};

class Storage {
 public:
  struct Array {
    Memory memory;
    size_t row_bytes = 0;
  };

  // One of the Weights that it was made from: a linear layer's parts, or [gate], up and down, and
  // then the same of a shared expert.
  struct Part {
    WeightShape shape;
    bool high_nibble_first = false;
    bool is_down = false;
    int first_row = 0;
    bool is_shared = false;
    uint64_t signature = 0;
  };

  Storage() = default;
  Storage(const LayerSpec& spec, const Backend& backend, Layout layout, const Allocator& allocate);

  // The same form over other copies of the arrays or, with none, over the same ones as they are
  // now.
  Storage rebound(std::span<void* const> arrays) const;

  Extras extras_of(size_t part) const;  // those that any expert has
  void unpack(size_t index, const WeightArrays& to) const;

  // Throws if the experts can't share this layer. `records` are in host memory.
  void check(const MatrixRecord* records) const;

  int64_t rows() const { return experts_; }
  const std::vector<Array>& arrays() const { return arrays_; }
  const std::vector<Part>& parts() const { return parts_; }
  int64_t experts_of(const Part& part) const { return part.is_shared ? 1 : experts_ - shared_; }
  const MatrixRecord* records() const;  // [rows, matrices in a row], on the device
  const Projection& first() const { return first_.projection; }
  const Projection& down() const { return down_.projection; }
  int scale_span() const { return scale_span_; }
  int lean() const { return lean_; }
  size_t bytes() const;

 private:
  struct Side {
    Projection projection;
    bool has_bias = false;
    bool has_pre_quant_scale = false;
  };

  // One matrix of a row: a whole one, or a piece of a shared one.
  struct Piece {
    int row;
    size_t record;
    WeightShape shape;
    int64_t first_output;  // in the part's arrays for all its experts
    int64_t first_input;
  };

  std::vector<Piece> pieces_of(size_t index) const;

  template <typename Visitor>
  void for_each_array(Visitor visit);
  void point_at_arrays();
  MatrixPlace place_of(const Part& part, const Piece& piece, float global_scale) const;
  uint64_t signature_of(const Part& part) const;
  void pack(const LayerSpec& spec, size_t index, std::vector<MatrixRecord>& records,
            std::vector<float>& bias, std::vector<float>& input_scales) const;
  void pad_with_zeros(const Part& part, const Piece& last) const;
  void unpack_side_by_side(const WeightShape& shape, std::span<const UnpackJob> jobs) const;
  std::vector<MatrixRecord> read_records() const;
  void take_facts_from(std::span<const MatrixRecord> records);

  const Side& side_of(const Part& part) const { return part.is_down ? down_ : first_; }

  const Backend* backend_ = nullptr;
  int64_t experts_ = 0;  // 1 for a linear layer
  int64_t shared_ = 0;   // of those
  size_t matrices_ = 0;  // in a row
  bool activates_ = false;
  bool gated_ = false;
  std::vector<Part> parts_;
  Side first_;
  Side down_;
  std::vector<Array> arrays_;  // the records are last
  int scale_span_ = 0;
  int lean_ = 0;
};

}  // namespace anyfp4::core
