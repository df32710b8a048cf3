// A row of a family's table of kernels, and how one GEMM is laid over a device.
#pragma once

#include "pack/layout.h"

namespace anyfp4::core {

class Family;
class Launcher;

// A block computes `tokens` tokens x (row_warps x strips x 16) weight rows, and has k_warps sets of
// those warps, which share out K. Every kernel serves layers of any size.
struct Kernel {
  const char* name;
  int tokens;
  int strips;     // to a warp
  int stages;     // loads in flight; 0 for as many as fit
  int row_warps;  // 0 where the family chooses for each problem
  int k_warps;
  int registers;  // a thread's budget
  InputFormat input = InputFormat::k16Bit;
  int producer_warps = 0;  // which only load

  // The registry fills these in.
  const Family* family = nullptr;
  const Launcher* launcher = nullptr;  // null if this build has no code for the family
  size_t row = 0;                      // in the family's table
  size_t index = 0;                    // among all kernels

  constexpr int warps() const { return row_warps * k_warps; }
  constexpr Precision precision() const { return precision_of(input); }
  constexpr bool quantizes() const { return input != InputFormat::k16Bit; }
  constexpr bool is_fp8() const { return input == InputFormat::kFp8; }
};

// One GEMM's kernel, with all that the table leaves open filled in.
struct Launch {
  const Kernel* kernel = nullptr;
  int row_warps = 1;
  int k_warps = 1;
  int k_blocks = 1;       // that share out K
  int narrow_blocks = 0;  // the last blocks of rows, which leave some of their warps idle
  int later_tiles = 0;    // the last tiles of tokens, which the GEMM quantizes for itself
  int shared_bytes = 0;

  constexpr int rows() const { return row_warps * kernel->strips * kStripRows; }
  constexpr int threads() const { return (row_warps * k_warps + kernel->producer_warps) * 32; }
};

}  // namespace anyfp4::core
