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

// In the order of the parts.
const Weight& weight_at(const LayerSpec& spec, size_t index) {
  if (index < spec.parts.size()) return spec.parts[index];
  return index == spec.parts.size() && spec.down ? *spec.down
                                                 : spec.shared[index - spec.parts.size() - 1];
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
      experts_(std::ssize(spec.parts.front().experts) + spec.shared_pieces()),
      shared_(spec.shared_pieces()),
      matrices_(spec.parts.size() + (spec.down ? 1 : 0)),
      activates_(spec.down || spec.activates),
      gated_(spec.gated()),
      first_{projection_of(layout, fused_shape(spec.parts), experts_)} {
  int first_row = 0;
  for (const Weight& part : spec.parts) {
    parts_.push_back({part.shape, part.high_nibble_first, false, first_row});
    first_row += static_cast<int>(part.shape.rows);
  }
  if (spec.down) {
    parts_.push_back({spec.down->shape, spec.down->high_nibble_first, true});
    down_.projection = projection_of(layout, spec.down->shape, experts_);
  }
  for (size_t i = 0; i < spec.shared.size(); ++i) {
    const Weight& own = spec.shared[i];
    parts_.push_back(
        {own.shape, own.high_nibble_first, parts_[i].is_down, parts_[i].first_row, true});
  }
  for (size_t i = 0; i < parts_.size(); ++i) {
    Side& side = parts_[i].is_down ? down_ : first_;
    for (const Matrix& matrix : weight_at(spec, i).experts) {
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
  add_array(matrices_ * sizeof(MatrixRecord));
  point_at_arrays();

  std::vector<MatrixRecord> records(experts_ * matrices_);
  for (const Side* side : {&first_, &down_}) {
    const Projection& own = side->projection;
    std::vector<float> bias(side->has_bias ? experts_ * own.packed.geometry.rows : 0);
    std::vector<float> scales(side->has_pre_quant_scale ? experts_ * own.shape.columns : 0, 1);
    for (size_t i = 0; i < parts_.size(); ++i) {
      if (&side_of(parts_[i]) == side) pack(spec, i, records, bias, scales);
    }
    if (!bias.empty()) backend.copy(own.packed.bias, bias.data(), bias.size() * sizeof(float));
    if (scales.empty()) continue;
    backend.copy(own.pre_quant_scale, scales.data(), scales.size() * sizeof(float));
  }
  backend.copy(arrays_.back().memory.get(), records.data(), records.size() * sizeof(MatrixRecord));
  take_facts_from(records);
}

std::vector<Storage::Piece> Storage::pieces_of(size_t index) const {
  const Part& part = parts_.at(index);
  const int64_t first_row = part.is_shared ? experts_ - shared_ : 0;
  const int64_t width = down_.projection.shape.columns;
  std::vector<Piece> pieces;
  for (int64_t i = 0; i < (part.is_shared ? shared_ : experts_ - shared_); ++i) {
    const int64_t row = first_row + i;
    Piece piece{static_cast<int>(row), row * matrices_ + index % matrices_, part.shape,
                i * part.shape.rows, i * part.shape.columns};
    if (part.is_shared) {
      piece.first_output = part.is_down ? 0 : i * width;
      piece.first_input = part.is_down ? i * width : 0;
      int64_t& features = part.is_down ? piece.shape.columns : piece.shape.rows;
      features = std::min(width, features - i * width);
    }
    pieces.push_back(piece);
  }
  return pieces;
}

MatrixPlace Storage::place_of(const Part& part, const Piece& piece, float global_scale) const {
  const bool gated = gated_ && !part.is_down;
  return {.shape = piece.shape,
          .high_nibble_first = part.high_nibble_first,
          .global_scale = global_scale,
          .packed = side_of(part).projection.packed,
          .expert = piece.row,
          .first_row = gated ? 0 : part.first_row,
          .gated = gated,
          .up = part.first_row > 0};
}

uint64_t Storage::signature_of(const Part& part) const {
  const WeightShape& shape = part.shape;
  const Side& side = side_of(part);
  return hash_of<int64_t>(std::array<int64_t, 8>{
      shape.rows, shape.columns, shape.block, static_cast<int64_t>(shape.format),
      static_cast<int64_t>(side.projection.packed.layout), side.has_bias ? 1 : 0,
      side.has_pre_quant_scale ? 1 : 0, part.is_shared ? 1 : 0});
}

void Storage::pack(const LayerSpec& spec, size_t index, std::vector<MatrixRecord>& records,
                   std::vector<float>& bias, std::vector<float>& input_scales) const {
  const Part& part = parts_[index];
  const Projection& projection = side_of(part).projection;
  const auto pack_alike = [&](std::span<const Piece> pieces, const Weight& weight) {
    std::vector<PackJob> jobs;
    for (size_t i = 0; i < pieces.size(); ++i) {
      const Matrix& matrix = weight.experts[i];
      jobs.push_back({place_of(part, pieces[i], matrix.global_scale), matrix.codes, matrix.scales});
    }
    const std::vector<PackReport> reports = backend_->pack(jobs);
    for (size_t i = 0; i < pieces.size(); ++i) {
      const Piece& piece = pieces[i];
      const Matrix& matrix = weight.experts[i];
      require(reports[i].illegal_row == INT_MAX, "{}: row {} has a block scale that is {}",
              matrix.name, (part.is_shared ? piece.first_output : 0) + reports[i].illegal_row,
              part.shape.format == Format::kNvfp4 ? "NaN or negative" : "NaN");
      for (int row = 0; row < std::ssize(matrix.bias); ++row) {
        bias[projection.packed.row_index(piece.row, jobs[i].place.packed_row(row))] =
            matrix.bias[row];
      }
      if (!matrix.pre_quant_scale.empty()) {
        std::copy(matrix.pre_quant_scale.begin(), matrix.pre_quant_scale.end(),
                  &input_scales[piece.row * projection.shape.columns]);
      }
      records[piece.record] = {.signature = part.signature,
                               .input_hash = hash_of<float>(matrix.pre_quant_scale),
                               .global_scale = matrix.global_scale,
                               .input_scale = matrix.input_scale.value_or(0),
                               .input_scale_fp8 = matrix.input_scale_fp8.value_or(0),
                               .lean = static_cast<uint16_t>(reports[i].lean.value()),
                               .scale_span = static_cast<uint8_t>(reports[i].scale_span),
                               .extras = extra_bits(matrix)};
    }
  };
  const std::vector<Piece> pieces = pieces_of(index);
  if (!part.is_shared) return pack_alike(pieces, weight_at(spec, index));
  for (int64_t i = 0; i < shared_; ++i) {
    pack_alike({&pieces[i], 1}, shared_piece(spec, index - matrices_, i));
  }
  if (!part.is_down) pad_with_zeros(part, pieces.back());
}

// Unlike other padding, these rows' results are used. So they need scales that every kernel decodes
// to a finite number.
void Storage::pad_with_zeros(const Part& part, const Piece& last) const {
  MatrixPlace place = place_of(part, last, 1);
  place.first_row += static_cast<int>(last.shape.rows);
  place.shape.rows = down_.projection.shape.columns - last.shape.rows;
  if (place.shape.rows == 0) return;
  const auto [format, block, rows, columns] = place.shape;
  const std::vector<uint8_t> codes(rows * columns / 2);
  const std::vector<uint8_t> scales(rows * columns / block, format == Format::kMxfp4 ? 127 : 0);
  backend_->pack(
      std::array{PackJob{place, {codes.data(), columns / 2}, {scales.data(), columns / block}}});
}

const MatrixRecord* Storage::records() const {
  return reinterpret_cast<const MatrixRecord*>(arrays_.back().memory.get());
}

std::vector<MatrixRecord> Storage::read_records() const {
  std::vector<MatrixRecord> copies(experts_ * matrices_);
  backend_->copy(copies.data(), records(), copies.size() * sizeof(MatrixRecord));
  check(copies.data());
  return copies;
}

void Storage::check(const MatrixRecord* records) const {
  for (int64_t expert = 0; expert < experts_; ++expert) {
    const MatrixRecord* own = records + expert * matrices_;
    const size_t first_part = expert < experts_ - shared_ ? 0 : matrices_;
    for (size_t i = 0; i < matrices_; ++i) {
      require(own[i].signature == parts_[first_part + i].signature,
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
    const bool is_down = parts_[i % matrices_].is_down;
    Projection& own = (is_down ? down_ : first_).projection;
    int& lean = is_down ? down_lean : first_lean;
    lean = std::max<int>(lean, record.lean);
    scale_span_ = std::max<int>(scale_span_, record.scale_span);
    own.static_fp8_scale = std::max(own.static_fp8_scale, usable_scale(record.input_scale_fp8));
    own.static_fp4_scale = std::max(own.static_fp4_scale, usable_scale(record.input_scale));
  }
  // An activation multiplies two results of the first GEMM, or squares one, so their losses add.
  lean_ = activates_ ? 2 * first_lean + down_lean : first_lean;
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
  for (const Piece& piece : pieces_of(part)) {
    for (size_t bit = 0; bit < kExtras.size(); ++bit) {
      extras.*kExtras[bit] |= (records[piece.record].extras >> bit & 1) != 0;
    }
  }
  return extras;
}

void Storage::unpack(size_t index, const WeightArrays& to) const {
  const Part& part = parts_.at(index);
  const Projection& projection = side_of(part).projection;
  require((to.codes == nullptr) == (to.scales == nullptr), "codes and scales go together");
  const std::vector<MatrixRecord> records = read_records();
  const auto read = [&](bool wanted, const float* from, int64_t row_size, float otherwise) {
    std::vector<float> values(wanted ? experts_ * row_size : 0, otherwise);
    if (wanted && from != nullptr) {
      backend_->copy(values.data(), from, values.size() * sizeof(float));
    }
    return values;
  };
  const int64_t inputs = projection.shape.columns;
  const auto bias =
      read(to.bias != nullptr, projection.packed.bias, projection.packed.geometry.rows, 0);
  const auto scales = read(to.pre_quant_scale != nullptr, projection.pre_quant_scale, inputs, 1);

  std::vector<UnpackJob> jobs;
  for (const Piece& piece : pieces_of(index)) {
    const MatrixRecord& record = records[piece.record];
    const MatrixPlace place = place_of(part, piece, record.global_scale);
    const int expert = part.is_shared ? 0 : piece.row;
    if (to.global_scale != nullptr) to.global_scale[expert] = record.global_scale;
    if (to.input_scale != nullptr) to.input_scale[expert] = record.input_scale;
    if (to.input_scale_fp8 != nullptr) to.input_scale_fp8[expert] = record.input_scale_fp8;
    if (to.pre_quant_scale != nullptr) {
      std::copy_n(&scales[piece.row * inputs], piece.shape.columns,
                  to.pre_quant_scale + piece.first_input);
    }
    const bool has_bias = to.bias != nullptr && (!part.is_shared || piece.first_input == 0);
    for (int row = 0; has_bias && row < piece.shape.rows; ++row) {
      to.bias[piece.first_output + row] =
          bias[place.packed.row_index(piece.row, place.packed_row(row))];
    }
    if (to.codes == nullptr) continue;
    const int64_t first = piece.first_output * part.shape.columns;
    jobs.push_back({place, to.codes + first / 2, to.scales + first / part.shape.block});
  }
  if (jobs.empty()) return;
  if (!part.is_shared) return backend_->unpack(jobs);
  if (part.is_down) return unpack_side_by_side(part.shape, jobs);
  for (const UnpackJob& job : jobs) backend_->unpack({&job, 1});
}

// The jobs all name the arrays of the whole matrix. Each writes contiguous rows, so their columns
// are put together in host memory.
void Storage::unpack_side_by_side(const WeightShape& shape, std::span<const UnpackJob> jobs) const {
  const int64_t values = shape.rows * shape.columns;
  std::vector<uint8_t> codes(values / 2);
  std::vector<uint8_t> scales(values / shape.block);
  int64_t first = 0;
  for (const UnpackJob& job : jobs) {
    const int64_t columns = job.place.shape.columns;
    std::vector<uint8_t> own_codes(shape.rows * columns / 2);
    std::vector<uint8_t> own_scales(shape.rows * columns / shape.block);
    backend_->unpack(std::array{UnpackJob{job.place, own_codes.data(), own_scales.data()}});
    for (int64_t row = 0; row < shape.rows; ++row) {
      const int64_t from = row * columns;
      const int64_t to = row * shape.columns + first;
      std::copy_n(&own_codes[from / 2], columns / 2, &codes[to / 2]);
      std::copy_n(&own_scales[from / shape.block], columns / shape.block,
                  &scales[to / shape.block]);
    }
    first += columns;
  }
  backend_->copy(jobs.front().codes, codes.data(), codes.size());
  backend_->copy(jobs.front().scales, scales.data(), scales.size());
}

size_t Storage::bytes() const {
  size_t total = 0;
  for (const Array& array : arrays_) total += experts_ * array.row_bytes;
  return total;
}

}  // namespace anyfp4::core
