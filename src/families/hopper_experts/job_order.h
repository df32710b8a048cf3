// The order in which the blocks of an MoE kernel take its jobs.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace anyfp4::core::hopper_experts {

// A launch runs one GEMM, or both, the first `lead` tiles ahead. A job's inputs thus always have
// earlier tickets than it. Only running blocks take tickets, so none waits for one that isn't
// resident.
struct JobOrder {
  struct Place {
    int gemm;
    uint32_t tile;
    uint32_t row_block;
  };

  constexpr uint32_t jobs(uint32_t tiles) const { return tiles * (row_blocks[0] + row_blocks[1]); }

  constexpr Place place(uint32_t ticket, uint32_t tiles) const {
    const auto [firsts, seconds] = row_blocks;
    const uint32_t ahead = std::min(lead, tiles);
    int gemm = 0;
    uint32_t index = ticket;  // among that GEMM's jobs
    if (ticket >= ahead * firsts) {
      // A round has one tile's worth of each.
      const uint32_t round =
          std::min((ticket - ahead * firsts) / (firsts + seconds), tiles - ahead);
      const uint32_t in_round = ticket - ahead * firsts - round * (firsts + seconds);
      gemm = round == tiles - ahead || in_round >= firsts ? 1 : 0;
      index = ticket - (gemm == 0 ? round * seconds : std::min(ahead + round + 1, tiles) * firsts);
    }
    // As in the other kernels, a group's tiles take each block of rows together.
    const uint32_t per_group = group * (gemm == 0 ? firsts : seconds);
    const uint32_t first = index / per_group * group;
    const uint32_t size = std::min(group, tiles - first);
    return {gemm, first + index % per_group % size, index % per_group / size};
  }

  std::array<uint32_t, 2> row_blocks{};  // the second is 0 if there is one GEMM
  uint32_t group = 1;                    // of tiles
  uint32_t lead = UINT32_MAX;            // at least a group
};

}  // namespace anyfp4::core::hopper_experts
