#include "layer/storage.h"

#include <algorithm>
#include <climits>

#include "layer/arrays.h"

namespace anyfp4::core {
namespace {

constexpr std::array kExtras = {&Extras::input_scale, &Extras::input_scale_fp8,
                                &Extras::pre_quant_scale, &Extras::bias};

uint8_t extra_bits(const Matrix& matrix) {
  const Extras extras{matrix.input_scale.has_value(), matrix.input_scale_fp8.has_value(),
                      !matrix.pre_quant_scale.empty(), !matrix.bias.empty()};
  uint8_t bits = 0;
  for (size_t i = 0; i < kExtras.size(); ++i) bits |= (extras.*kExtras[i] ? 1 : 0) << i;
  return bits;
}

template <typename T>
uint64_t hash_of(std::span<const T> values) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(values.data()), values.size_bytes()});
}

Projection projection_of(Layout layout, const WeightShape& shape, int64_t experts) {
  packed_bytes(layout, shape, experts);  // refuses sizes that overflow
  const Geometry geometry = padded_geometry(layout, shape.rows, shape.columns, shape.block);
  return {.packed = {.geometry = geometry,
                     .expert_bytes = geometry.bytes(),
                     .layout = layout,
                     .scale_code = scale_code(shape.format, layout),
                     .expert_scale_bytes = geometry.bytes()},
          .shape = shape};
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

// Calls visit(pointer, elements in a row) for each array but the records, in order.
template <typename Visitor>
void Storage::for_each_array(Visitor visit) {
  // NOLINTBEGIN(misc-const-correctness): one visitor sets the pointers.
  for (Side* side : {&first_, &down_}) {
    Projection& projection = side->projection;
    Packed& packed = projection.packed;
    // NOLINTEND(misc-const-correctness)
    if (packed.expert_bytes == 0) continue;
    visit(packed.data, packed.expert_bytes);
    visit(packed.row_scales, packed.geometry.rows);
    if (side->has_bias) visit(packed.bias, packed.geometry.rows);
    if (side->has_pre_quant_scale) visit(projection.pre_quant_scale, projection.shape.columns);
  }
}

void Storage::point_at_arrays() {
  auto next = arrays_.begin();
  for_each_array([&]<typename T>(T*& pointer, int64_t /*elements*/) {
    pointer = reinterpret_cast<T*>(next++->memory.get());
  });
  for (Packed* packed : {&first_.projection.packed, &down_.projection.packed}) {
    packed->scales = packed->data + packed->geometry.code_bytes();
  }
}

Storage::Storage(const LayerSpec& spec, const Backend& backend, Layout layout,
                 const Allocator& allocate)
    : backend_(&backend),
      experts_(std::ssize(spec.parts.front().experts)),
      gated_(spec.down && spec.moe.activation.gated()),
      first_{projection_of(layout, fused_shape(spec.parts), experts_)} {
  std::vector<const Weight*> weights;
  int first_row = 0;
  for (const Weight& part : spec.parts) {
    weights.push_back(&part);
    parts_.push_back({part.shape, part.high_nibble_first, false, first_row});
    first_row += static_cast<int>(part.shape.rows);
  }
  if (spec.down) {
    weights.push_back(&*spec.down);
    parts_.push_back({spec.down->shape, spec.down->high_nibble_first, true});
    down_.projection = projection_of(layout, spec.down->shape, experts_);
  }
  for (size_t i = 0; i < parts_.size(); ++i) {
    Side& side = parts_[i].is_down ? down_ : first_;
    for (const Matrix& matrix : weights[i]->experts) {
      side.has_bias |= !matrix.bias.empty();
      side.has_pre_quant_scale |= !matrix.pre_quant_scale.empty();
    }
  }

  for (Part& part : parts_) part.signature = signature_of(part);

  const auto add_array = [&](size_t row_bytes) {
    const size_t bytes = experts_ * row_bytes;
    const Memory memory = allocate ? allocate(experts_, row_bytes) : backend.allocate(bytes);
    require_array("the layer's storage", memory.get(), kStorageAlignment);
    backend.fill(memory.get(), 0, bytes);  // Zero is right for padding.
    arrays_.push_back({memory, row_bytes});
  };
  for_each_array([&](auto* pointer, int64_t elements) { add_array(elements * sizeof(*pointer)); });
  add_array(parts_.size() * sizeof(MatrixRecord));
  point_at_arrays();

  std::vector<MatrixRecord> records(experts_ * parts_.size());
  for (const Side* side : {&first_, &down_}) {
    const Packed& packed = side->projection.packed;
    std::vector<float> bias(side->has_bias ? experts_ * packed.geometry.rows : 0);
    for (size_t i = 0; i < parts_.size(); ++i) {
      if (&side_of(parts_[i]) == side) pack(*weights[i], i, records, bias);
    }
    if (side->has_bias) backend.copy(packed.bias, bias.data(), bias.size() * sizeof(float));
  }
  backend.copy(arrays_.back().memory.get(), records.data(), records.size() * sizeof(MatrixRecord));
  take_facts_from(records);
}

MatrixPlace Storage::place_of(const Part& part, int expert, float global_scale) const {
  const bool gated = gated_ && !part.is_down;
  return {.shape = part.shape,
          .high_nibble_first = part.high_nibble_first,
          .global_scale = global_scale,
          .packed = side_of(part).projection.packed,
          .expert = expert,
          .first_row = gated ? 0 : part.first_row,
          .gated = gated,
          .up = part.first_row > 0};
}

uint64_t Storage::signature_of(const Part& part) const {
  const WeightShape& shape = part.shape;
  const Side& side = side_of(part);
  return hash_of<int64_t>(std::array<int64_t, 7>{
      shape.rows, shape.columns, shape.block, static_cast<int64_t>(shape.format),
      static_cast<int64_t>(side.projection.packed.layout), side.has_bias ? 1 : 0,
      side.has_pre_quant_scale ? 1 : 0});
}

void Storage::pack(const Weight& weight, size_t index, std::vector<MatrixRecord>& records,
                   std::vector<float>& bias) const {
  const Part& part = parts_[index];
  std::vector<PackJob> jobs;
  for (int expert = 0; expert < experts_; ++expert) {
    const Matrix& matrix = weight.experts[expert];
    jobs.push_back({place_of(part, expert, matrix.global_scale), matrix.codes, matrix.scales});
  }
  const std::vector<PackReport> reports = backend_->pack(jobs);

  const Projection& projection = side_of(part).projection;
  std::vector<float> input_scales(
      projection.pre_quant_scale != nullptr ? experts_ * part.shape.columns : 0, 1);
  for (int expert = 0; expert < experts_; ++expert) {
    const Matrix& matrix = weight.experts[expert];
    require(reports[expert].illegal_row == INT_MAX, "{}: row {} has a block scale that is {}",
            matrix.name, reports[expert].illegal_row,
            part.shape.format == Format::kNvfp4 ? "NaN or negative" : "NaN");
    for (int row = 0; row < std::ssize(matrix.bias); ++row) {
      bias[projection.packed.row_index(expert, jobs[expert].place.packed_row(row))] =
          matrix.bias[row];
    }
    if (!matrix.pre_quant_scale.empty()) {
      std::copy(matrix.pre_quant_scale.begin(), matrix.pre_quant_scale.end(),
                &input_scales[expert * part.shape.columns]);
    }
    records[expert * parts_.size() + index] = {
        .signature = part.signature,
        .input_hash = hash_of<float>(matrix.pre_quant_scale),
        .global_scale = matrix.global_scale,
        .input_scale = matrix.input_scale.value_or(0),
        .input_scale_fp8 = matrix.input_scale_fp8.value_or(0),
        .lean = static_cast<uint16_t>(reports[expert].lean.value()),
        .scale_span = static_cast<uint8_t>(reports[expert].scale_span),
        .extras = extra_bits(matrix)};
  }
  if (input_scales.empty()) return;
  backend_->copy(projection.pre_quant_scale, input_scales.data(),
                 input_scales.size() * sizeof(float));
}

const MatrixRecord* Storage::records() const {
  return reinterpret_cast<const MatrixRecord*>(arrays_.back().memory.get());
}

std::vector<MatrixRecord> Storage::read_records() const {
  std::vector<MatrixRecord> copies(experts_ * parts_.size());
  backend_->copy(copies.data(), records(), copies.size() * sizeof(MatrixRecord));
  check(copies.data());
  return copies;
}

void Storage::check(const MatrixRecord* records) const {
  for (int64_t expert = 0; expert < experts_; ++expert) {
    const MatrixRecord* own = records + expert * parts_.size();
    for (size_t i = 0; i < parts_.size(); ++i) {
      require(own[i].signature == parts_[i].signature,
              "row {} of the storage wasn't packed for a layer of this shape, format and layout",
              expert);
    }
    // Kernels scale a token once, before routing.
    require(own->input_hash == records->input_hash,
            "experts 0 and {} read the same input, so their pre_quant_scale must be the same",
            expert);
  }
}

void Storage::take_facts_from(std::span<const MatrixRecord> records) {
  scale_span_ = 0;
  int first_lean = 0;
  int down_lean = 0;
  for (Projection* own : {&first_.projection, &down_.projection}) {
    own->static_fp8_scale = own->static_fp4_scale = 0;
  }
  for (size_t i = 0; i < records.size(); ++i) {
    const MatrixRecord& record = records[i];
    const bool is_down = parts_[i % parts_.size()].is_down;
    Projection& own = (is_down ? down_ : first_).projection;
    int& lean = is_down ? down_lean : first_lean;
    lean = std::max<int>(lean, record.lean);
    scale_span_ = std::max<int>(scale_span_, record.scale_span);
    own.static_fp8_scale = std::max(own.static_fp8_scale, usable_scale(record.input_scale_fp8));
    own.static_fp4_scale = std::max(own.static_fp4_scale, usable_scale(record.input_scale));
  }
  // An activation multiplies two results of the first GEMM, or squares one, so their losses add.
  lean_ = parts_.back().is_down ? 2 * first_lean + down_lean : first_lean;
}

Storage Storage::rebound(std::span<void* const> arrays) const {
  require(arrays.empty() || arrays.size() == arrays_.size(), "the layer has {} arrays, not {}",
          arrays_.size(), arrays.size());
  Storage result = *this;
  for (size_t i = 0; i < arrays.size(); ++i) {
    require_array("the layer's storage", arrays[i], kStorageAlignment);
    Memory& memory = result.arrays_[i].memory;
    if (arrays[i] != memory.get()) memory = Memory(Memory(), static_cast<uint8_t*>(arrays[i]));
  }
  result.point_at_arrays();
  const std::vector<MatrixRecord> records = result.read_records();
  result.take_facts_from(records);
  return result;
}

Extras Storage::extras_of(size_t part) const {
  const std::vector<MatrixRecord> records = read_records();
  Extras extras;
  for (size_t i = part; i < records.size(); i += parts_.size()) {
    for (size_t bit = 0; bit < kExtras.size(); ++bit) {
      extras.*kExtras[bit] |= (records[i].extras >> bit & 1) != 0;
    }
  }
  return extras;
}

void Storage::unpack(size_t index, const WeightArrays& to) const {
  const Part& part = parts_.at(index);
  const Projection& projection = side_of(part).projection;
  const auto [format, block, rows, columns] = part.shape;
  require((to.codes == nullptr) == (to.scales == nullptr), "codes and scales go together");
  const std::vector<MatrixRecord> records = read_records();
  std::vector<float> bias(to.bias != nullptr ? experts_ * projection.packed.geometry.rows : 0);
  if (to.bias != nullptr && projection.packed.bias != nullptr) {
    backend_->copy(bias.data(), projection.packed.bias, bias.size() * sizeof(float));
  }
  if (to.pre_quant_scale != nullptr && projection.pre_quant_scale != nullptr) {
    backend_->copy(to.pre_quant_scale, projection.pre_quant_scale,
                   experts_ * columns * sizeof(float));
  } else if (to.pre_quant_scale != nullptr) {
    std::fill_n(to.pre_quant_scale, experts_ * columns, 1.0F);
  }

  std::vector<UnpackJob> jobs;
  for (int expert = 0; expert < experts_; ++expert) {
    const MatrixRecord& record = records[expert * parts_.size() + index];
    const MatrixPlace place = place_of(part, expert, record.global_scale);
    if (to.global_scale != nullptr) to.global_scale[expert] = record.global_scale;
    if (to.input_scale != nullptr) to.input_scale[expert] = record.input_scale;
    if (to.input_scale_fp8 != nullptr) to.input_scale_fp8[expert] = record.input_scale_fp8;
    for (int row = 0; to.bias != nullptr && row < rows; ++row) {
      to.bias[expert * rows + row] = bias[place.packed.row_index(expert, place.packed_row(row))];
    }
    if (to.codes == nullptr) continue;
    jobs.push_back({place, to.codes + expert * rows * (columns / 2),
                    to.scales + expert * rows * (columns / block)});
  }
  if (!jobs.empty()) backend_->unpack(jobs);
}

size_t Storage::bytes() const {
  size_t total = 0;
  for (const Array& array : arrays_) total += experts_ * array.row_bytes;
  return total;
}

}  // namespace anyfp4::core
