// How far a matrix leans to one sign, which decides whether FP8 sums of it come out too low.
//
// SM89 and Hopper cut each FP8 product off, toward zero, 13 bits below the running sum. With as
// many positive products as negative ones those losses cancel. Otherwise the sum loses a share of
// itself that is proportional to the excess of one sign. Inputs of one sign are the usual way to
// that excess, as after a ReLU, and it is then the weights' own.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/math.h"

namespace anyfp4::core {

// Of eight codes, how many more are above zero than below.
ANYFP4_HOST_DEVICE inline int excess_of(uint32_t codes) {
  // Adding 7 carries into the sign's place unless the magnitude is 0.
  const uint32_t nonzero = ((codes & 0x77777777) + 0x77777777) & 0x88888888;
  // The product sums all eight nibbles into the highest.
  const auto count = [](uint32_t bits) { return static_cast<int>((bits >> 3) * 0x11111111 >> 28); };
  return count(nonzero & ~codes) - count(nonzero & codes);
}

// The mean of the rows' excesses, each weighted by its square: with such inputs a row's output is
// proportional to its excess too. Sums of integers come out the same in any order.
struct Lean {
  // In units of 8, up to 2^11, so that 2^30 rows can't overflow.
  static constexpr int kUnit = 8;

  unsigned long long squares = 0;  // the type that atomicAdd takes
  unsigned long long cubes = 0;

  static constexpr Lean of_row(int excess) {
    const unsigned long long units = std::min((excess < 0 ? -excess : excess) / kUnit, 1 << 11);
    return {units * units, units * units * units};
  }

  constexpr int value() const {
    return squares == 0 ? 0 : static_cast<int>(kUnit * cubes / squares);
  }
};

// An H100 loses up to 0.9% at 560. Weights of random signs lean by 1.5 times the root of K.
constexpr int kMostFp8Lean = 500;

}  // namespace anyfp4::core
