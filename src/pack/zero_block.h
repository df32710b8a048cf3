// Where an MXFP4 block whose codes are all zeros keeps its scale.
//
// Exporters give such a block any scale, and it must not widen its row's span. But E8M0 has no
// zero, and a kernel must decode the stored byte to a finite number without disturbing the one
// beside it. In FP16 only 62 bytes are that harmless, so the 255 scales are permuted to put the
// likely ones there. Where the zeros all have one sign, eight of their sign bits hold the scale
// instead, and any scale will do. Each step is one to one, so nothing is lost.
#pragma once

#include "pack/packed.h"

namespace anyfp4::core {

class ZeroBlock {
 public:
  // Both directions change the signs in `codes`, and return the other form of the scale.
  ANYFP4_HOST_DEVICE static uint32_t hide(uint32_t scale, Chunk& codes) {
    const uint32_t rank = trade(scale < kLikelyEnd ? (scale + kLikely) % kLikelyEnd : scale, codes);
    if (rank < kHarmless) return rank <= 30 ? 127 - rank : rank + 98;
    return rank == 254 ? 128 : rank < 159 ? rank - kHarmless : rank + 1;
  }

  ANYFP4_HOST_DEVICE static uint32_t reveal(uint32_t stored, Chunk& codes) {
    const uint32_t rank = trade(rank_of(stored), codes);
    return rank < kLikelyEnd ? (rank + kLikelyEnd - kLikely) % kLikelyEnd : rank;
  }

  // The span that keeps a layer from the kernels to which this stored byte isn't harmless.
  static constexpr int span_of(uint32_t stored) {
    if (stored == 128) return kUnboundedSpan;  // an infinity in BF16
    return rank_of(stored) < kHarmless ? 0 : kWidestFp16Span + 1;
  }

 private:
  // The stored bytes 97 to 159 but for 128. They stand for the scales 88 to 143, and 0 to 5.
  static constexpr uint32_t kHarmless = 62;
  static constexpr uint32_t kLikely = 56;
  static constexpr uint32_t kLikelyEnd = 144;

  static constexpr uint32_t rank_of(uint32_t stored) {
    if (stored == 128) return 254;
    if (stored < 97) return stored + kHarmless;
    return stored < 128 ? 127 - stored : stored < 160 ? stored - 98 : stored - 1;
  }

  // If the last 24 zeros have one sign, exchanges the rank with the places where the first eight
  // differ from it. Doing that twice undoes it.
  ANYFP4_HOST_DEVICE static uint32_t trade(uint32_t rank, Chunk& codes) {
    const uint32_t rest = codes[1];
    if ((rest != 0 && rest != 0x88888888) || codes[2] != rest || codes[3] != rest) return rank;
    uint32_t differing = 0;
    uint32_t signs = rest;
    for (int i = 0; i < 8; ++i) {
      differing |= ((codes[0] ^ rest) >> (4 * i + 3) & 1) << i;
      signs ^= (rank >> i & 1) << (4 * i + 3);
    }
    if (differing == 255) return rank;  // That is no rank.
    codes[0] = signs;
    return differing;
  }
};

}  // namespace anyfp4::core
