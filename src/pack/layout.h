// Where packed weights lie. Each layout is a few index functions that packing, the kernels and the
// tests all use; docs/layouts.md gives the reasons. Offsets are in bytes from an expert's start.
//
// A *chunk* is 32 consecutive weights of a row: four 32-bit words, and whole scale blocks.
// A *strip* is 16 rows, the height of an MMA's A operand.
#pragma once

#include <array>
#include <cstdint>

#include "base/math.h"
#include "format/types.h"

namespace anyfp4::core {

constexpr int kChunkColumns = 32;
constexpr int kStripRows = 16;

// As checkpoints store it: nibble j of word i is column 8 i + j.
using Chunk = std::array<uint32_t, 4>;

// One packed matrix, padding included.
struct Geometry {
  int rows = 0;
  int columns = 0;
  int block = 16;

  constexpr int64_t code_bytes() const { return int64_t{rows} * columns / 2; }
  constexpr int64_t bytes() const { return code_bytes() + int64_t{rows} * columns / block; }
};

// For tensor cores that take 16-bit or FP8 weights. A strip is a run of tiles of 16 x 64 weights,
// each 512 bytes of codes followed by their scales.
struct TiledLayout {
  static constexpr Layout kLayout = Layout::kTiled;
  static constexpr int kRowMultiple = kStripRows;
  static constexpr int kColumnMultiple = 64;
  static constexpr int kTileCodeBytes = 512;

  static constexpr int tile_bytes(int block) { return kTileCodeBytes + kStripRows * 64 / block; }

  static constexpr int64_t tile_offset(Geometry g, int row, int tile) {
    return (int64_t{row / kStripRows} * (g.columns / 64) + tile) * tile_bytes(g.block);
  }

  // Every other four rows swap their two chunks, so that ldmatrix meets no bank conflict in a
  // tile that was copied to shared memory unchanged.
  static constexpr int chunk_in_tile(int row, int chunk) {
    return row % kStripRows * 32 + ((chunk ^ row / 4) & 1) * 16;
  }

  static constexpr int64_t chunk_offset(Geometry g, int row, int chunk) {
    return tile_offset(g, row, chunk / 2) + chunk_in_tile(row, chunk);
  }

  // An MMA lane works on rows r and r + 8, so their scales alternate and one load gets them all.
  static constexpr int64_t scale_offset(Geometry g, int row, int index) {
    const int per_row = 64 / g.block;
    return tile_offset(g, row, index / per_row) + kTileCodeBytes +
           (row % 8 * per_row + index % per_row) * 2 + row / 8 % 2;
  }

  // Word t holds what lane t of an MMA quad multiplies: columns 8 i + 2 t and 8 i + 2 t + 1, as
  // nibbles i and i + 4. The two then reach the halves of a register by the same shift.
  static constexpr int nibble_of(int column) {
    return column / 2 % 4 * 8 + column % 2 * 4 + column / 8;
  }

  static constexpr uint32_t code(const uint8_t* base, Geometry g, int row, int column) {
    const int nibble = nibble_of(column % kChunkColumns);
    return base[chunk_offset(g, row, column / kChunkColumns) + nibble / 2] >> nibble % 2 * 4 & 15;
  }

  ANYFP4_HOST_DEVICE static void store(uint8_t* base, Geometry g, int row, int chunk, Chunk codes) {
    Chunk words{};
    for (int column = 0; column < kChunkColumns; ++column) {
      const int nibble = nibble_of(column);
      words[nibble / 8] |= (codes[column / 8] >> column % 8 * 4 & 15) << nibble % 8 * 4;
    }
    *reinterpret_cast<Chunk*>(base + chunk_offset(g, row, chunk)) = words;
  }

  ANYFP4_HOST_DEVICE static Chunk load(const uint8_t* base, Geometry g, int row, int chunk) {
    const Chunk words = *reinterpret_cast<const Chunk*>(base + chunk_offset(g, row, chunk));
    Chunk codes{};
    for (int column = 0; column < kChunkColumns; ++column) {
      const int nibble = nibble_of(column);
      codes[column / 8] |= (words[nibble / 8] >> nibble % 8 * 4 & 15) << column % 8 * 4;
    }
    return codes;
  }
};

// What Blackwell's block-scaled MMAs dictate: plain rows of nibbles, and after them the scales in
// 512-byte groups of 128 rows x 4 scales.
struct BlackwellLayout {
  static constexpr Layout kLayout = Layout::kBlackwell;
  static constexpr int kRowMultiple = 128;
  static constexpr int kColumnMultiple = 128;
  static constexpr int kScaleGroupBytes = 512;

  static constexpr int64_t chunk_offset(Geometry g, int row, int chunk) {
    return int64_t{row} * (g.columns / 2) + int64_t{chunk} * 16;
  }

  static constexpr int64_t swizzle(int scales_in_row, int row, int index) {
    const int64_t group = int64_t{row / 128} * (scales_in_row / 4) + index / 4;
    return group * kScaleGroupBytes + (row % 32 * 16 + row / 32 % 4 * 4 + index % 4);
  }

  static constexpr int64_t scale_offset(Geometry g, int row, int index) {
    return g.code_bytes() + swizzle(g.columns / g.block, row, index);
  }

  static constexpr uint32_t code(const uint8_t* base, Geometry g, int row, int column) {
    return base[chunk_offset(g, row, 0) + column / 2] >> column % 2 * 4 & 15;
  }

  ANYFP4_HOST_DEVICE static void store(uint8_t* base, Geometry g, int row, int chunk, Chunk codes) {
    *reinterpret_cast<Chunk*>(base + chunk_offset(g, row, chunk)) = codes;
  }

  ANYFP4_HOST_DEVICE static Chunk load(const uint8_t* base, Geometry g, int row, int chunk) {
    return *reinterpret_cast<const Chunk*>(base + chunk_offset(g, row, chunk));
  }
};

// For CPUs, where each SIMD lane is a row. A strip is a run of 64-byte lines of 16 x 8 weights;
// the scales follow the codes, 16 rows to a block.
struct PanelLayout {
  static constexpr Layout kLayout = Layout::kPanel;
  static constexpr int kRowMultiple = kStripRows;
  static constexpr int kColumnMultiple = kChunkColumns;
  static constexpr int kLineBytes = 64;

  // Four rows share 16 bytes, in the order that lets a byte interleave, which works on such
  // groups in every instruction set, leave each row in its own 32-bit lane.
  static constexpr int64_t byte_offset(Geometry g, int row, int column) {
    return (int64_t{row / kStripRows} * (g.columns / 8) + column / 8) * kLineBytes +
           (row / 4 % 4 * 16 + column / 4 % 2 * 8 + row % 4 * 2 + column / 2 % 2);
  }

  static constexpr int64_t scale_offset(Geometry g, int row, int index) {
    return g.code_bytes() +
           (int64_t{row / kStripRows} * (g.columns / g.block) + index) * kStripRows +
           row % kStripRows;
  }

  static constexpr uint32_t code(const uint8_t* base, Geometry g, int row, int column) {
    return base[byte_offset(g, row, column)] >> column % 2 * 4 & 15;
  }

  ANYFP4_HOST_DEVICE static void store(uint8_t* base, Geometry g, int row, int chunk, Chunk codes) {
    uint8_t* first = base + byte_offset(g, row, chunk * kChunkColumns);
    for (int column = 0; column < kChunkColumns; column += 4) {
      *reinterpret_cast<uint16_t*>(first + byte_offset(g, 0, column)) =
          static_cast<uint16_t>(codes[column / 8] >> column % 8 * 4);
    }
  }

  ANYFP4_HOST_DEVICE static Chunk load(const uint8_t* base, Geometry g, int row, int chunk) {
    const uint8_t* first = base + byte_offset(g, row, chunk * kChunkColumns);
    Chunk codes{};
    for (int column = 0; column < kChunkColumns; column += 4) {
      const uint32_t four = *reinterpret_cast<const uint16_t*>(first + byte_offset(g, 0, column));
      codes[column / 8] |= four << column % 8 * 4;
    }
    return codes;
  }
};

template <typename Visitor>
constexpr auto visit_layout(Layout layout, Visitor visitor) {
  if (layout == Layout::kTiled) return visitor(TiledLayout{});
  return layout == Layout::kBlackwell ? visitor(BlackwellLayout{}) : visitor(PanelLayout{});
}

inline Geometry padded_geometry(Layout layout, int64_t rows, int64_t columns, int block) {
  return visit_layout(layout, [&]<typename L>(L) {
    return Geometry{static_cast<int>(round_up(rows, L::kRowMultiple)),
                    static_cast<int>(round_up(columns, L::kColumnMultiple)), block};
  });
}

// In a gated layer each strip holds eight gate rows and then the same eight up rows, which an MMA
// leaves in one thread.
constexpr int gated_row(int feature, bool up) {
  return feature / 8 * kStripRows + (up ? 8 : 0) + feature % 8;
}

// Where such a row is in weights that are read in place, which have `run` up rows and then the same
// gate rows. A run is 64 rows, after which the next begins, or else it is all of them.
constexpr int kShortRun = 64;
constexpr int up_then_gate_row(uint32_t row, uint32_t run) {
  const uint32_t feature = row / kStripRows * 8 + row % 8;
  const uint32_t earlier_gates = run == kShortRun ? feature / kShortRun * kShortRun : 0;
  return static_cast<int>(feature + earlier_gates + (row / 8 % 2 == 1 ? 0 : run));
}

}  // namespace anyfp4::core
