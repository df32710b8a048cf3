// The order in which the blocks of the persistent kernel take its jobs.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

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
  };

  // Where a run of rounds with the same phases starts. There are at most five.
  struct Run {
    uint32_t round = 0;
    uint32_t ticket = 0;
  };

  constexpr uint32_t jobs(uint32_t tiles) const { return tiles * (parts[0] + parts[1] + parts[2]); }

  // `run` is carried from one ticket to a later one.
  constexpr Place place(uint32_t ticket, uint32_t tiles, Run& run) const {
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
      total = in_round[0] + in_round[1] + in_round[2];
      const uint32_t next = run.ticket + (end - run.round) * total;
      if (ticket < next) break;
      run = {end, next};
    }
    const uint32_t round = run.round + (ticket - run.ticket) / total;
    const uint32_t at = (ticket - run.ticket) % total;
    // One call, since each has two divisions.
    int phase = kFirstGemm;
    uint32_t own = parts[0];
    uint32_t index = round * own + at;
    if (at >= in_round[0]) {
      const bool last = at >= in_round[0] + in_round[1];
      const uint32_t before = in_round[0] + (last ? in_round[1] : 0);
      phase = last ? kDownGemm : kQuantizing;
      own = last ? parts[2] : parts[1];
      index = (round - (last ? starts[2] : second)) * own + at - before;
    }
    return in_phase(phase, index, own, tiles);
  }

  std::array<uint32_t, kPhases> parts{};  // a tile's jobs
  uint32_t group = 1;                     // of tiles
  std::array<uint32_t, 2> lags{};         // of a phase that has jobs: at least a group

 private:
  // As in the other kernels, a group's tiles take each block of rows together.
  constexpr Place in_phase(int phase, uint32_t index, uint32_t of_tile, uint32_t tiles) const {
    const uint32_t per_group = group * of_tile;
    const uint32_t first = index / per_group * group;
    const uint32_t size = std::min(group, tiles - first);
    return {phase, first + index % per_group % size, index % per_group / size};
  }
};

}  // namespace anyfp4::core::jobs
