// The order in which the blocks of the persistent kernel take its jobs.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/math.h"

namespace anyfp4::core::jobs {

// A tile goes through up to three phases in one launch. A launch of one GEMM has only the first.
enum Phase { kFirstGemm, kQuantizing, kDownGemm, kPhases };

// A *round* has one tile's worth of jobs from each phase, and each phase is some rounds behind the
// one before. A job's inputs thus always have earlier tickets than it. Only running blocks take
// tickets, so none waits for one that isn't resident.
struct JobOrder {
  struct Place {
    int phase;
    uint32_t tile;
    uint32_t part;  // a block of rows, perhaps for a part of K, or a share of tokens to quantize
    uint32_t first_part;  // these two are of its pass, or else of its phase
    uint32_t parts;
  };

  // Where a run of rounds with the same phases starts. There are at most five.
  struct Run {
    uint32_t round = 0;
    uint32_t ticket = 0;
  };

  constexpr uint32_t jobs(uint32_t tiles) const { return tiles * (parts[0] + parts[1] + parts[2]); }

  // `run` is carried from one ticket to a later one.
  constexpr Place place(uint32_t ticket, uint32_t tiles, Run& run) const {
    const uint32_t before_passes = tiles * (parts[kFirstGemm] + parts[kQuantizing]);
    if (pass_parts > 0 && ticket >= before_passes) return in_passes(ticket - before_passes, tiles);
    const uint32_t second = std::min(lags[0], tiles);
    const std::array<uint32_t, kPhases> starts = {0, second, second + std::min(lags[1], tiles)};
    std::array<uint32_t, kPhases> in_round{};
    uint32_t total = 0;
    for (;;) {
      uint32_t end = UINT32_MAX;
      for (int phase = 0; phase < kPhases; ++phase) {
        const uint32_t change = starts[phase] + (run.round < starts[phase] ? 0 : tiles);
        if (change > run.round) end = std::min(end, change);
        in_round[phase] = run.round - starts[phase] < tiles ? parts[phase] : 0;
      }
      if (pass_parts > 0) in_round[kDownGemm] = 0;
      total = in_round[0] + in_round[1] + in_round[2];
      const uint32_t next = run.ticket + (end - run.round) * total;
      if (ticket < next) break;
      run = {end, next};
    }
    const uint32_t round = run.round + (ticket - run.ticket) / total;
    const uint32_t at = (ticket - run.ticket) % total;
    if (at < in_round[0]) return {kFirstGemm, round, at, 0, parts[0]};
    const uint32_t later = at - in_round[0];
    if (later < in_round[1]) return {kQuantizing, round - second, later, 0, parts[1]};
    return {kDownGemm, round - starts[2], later - in_round[1], 0, parts[2]};
  }

  // Tiles `first` to `end` have the same weights. They form groups, as even as can be, and a
  // group's tiles take each block of rows together, so that memory gives it once. This moves the
  // jobs among their group's tickets.
  constexpr Place in_group(Place place, uint32_t first, uint32_t end) const {
    if (end - first == 1) return place;
    const uint32_t size = ceil_div(end - first, ceil_div(end - first, most_in_group));
    const uint32_t rounds = (place.tile - first) % size;
    const uint32_t start = place.tile - rounds;
    const uint32_t tiles = std::min(size, end - start);
    const uint32_t index = rounds * place.parts + place.part - place.first_part;
    place.tile = start + index % tiles;
    place.part = place.first_part + index / tiles;
    return place;
  }

  std::array<uint32_t, kPhases> parts{};  // a tile's jobs
  uint32_t most_in_group = 1;
  std::array<uint32_t, 2> lags{};  // of a phase that has jobs: at least that

  // With this, down jobs come after all others instead, in passes over the tiles that each take so
  // many blocks of rows. An atomic sum then adds to only a few columns at a time, which stay in L2.
  uint32_t pass_parts = 0;

 private:
  constexpr Place in_passes(uint32_t index, uint32_t tiles) const {
    const uint32_t first = index / (tiles * pass_parts) * pass_parts;
    const uint32_t own = std::min(pass_parts, parts[kDownGemm] - first);
    index -= first * tiles;
    return {kDownGemm, index / own, first + index % own, first, own};
  }
};

// A linear layer's last wave may leave most blocks idle. Its jobs are then cut by their tokens into
// two or four, with a ticket each.
struct LastWave {
  static constexpr LastWave of(int64_t jobs, int blocks) {
    const int64_t left = jobs % blocks;
    if (jobs < blocks || left == 0 || 2 * left > blocks) return {};
    return {static_cast<uint32_t>(jobs - left), 4 * left > blocks ? 1U : 2U};
  }

  constexpr bool has(uint32_t ticket) const { return ticket >= first; }
  constexpr uint32_t job(uint32_t ticket) const {
    return has(ticket) ? first + ((ticket - first) >> halvings) : ticket;
  }
  constexpr uint32_t piece(uint32_t ticket) const { return (ticket - first) % (1 << halvings); }

  uint32_t first = UINT32_MAX;
  uint32_t halvings = 0;
};

}  // namespace anyfp4::core::jobs
