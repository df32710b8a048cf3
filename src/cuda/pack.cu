// Packs and unpacks one matrix, a warp to a row.

#include "cuda/entry_points.h"
#include "pack/unpack_row.h"

namespace anyfp4::core {
namespace {

__device__ int own_row() { return blockIdx.x * (kPackThreads / 32) + threadIdx.x / 32; }

template <typename L, int kBlock>
__global__ void pack(const __grid_constant__ PackJob job, PackReport* report, int rows_before) {
  const int lane = threadIdx.x % 32;
  const int row = own_row();
  if (row >= job.place.shape.rows) return;

  RowScan scan = scan_row(job, row, lane, 32);
  scan.lowest = __reduce_min_sync(~0U, scan.lowest);
  scan.highest = __reduce_max_sync(~0U, scan.highest);
  if (scan.illegal) atomicMin(&report->illegal_row, rows_before + row);
  const int own = write_row<L, kBlock>(job, row, shift_of(job.place, scan), lane, 32);
  const int span = __reduce_max_sync(~0U, own);
  if (lane == 0 && span > 0) atomicMax(&report->scale_span, span);
  const Lean lean = Lean::of_row(__reduce_add_sync(~0U, excess_of_row(job, row, lane, 32)));
  if (lane == 0 && lean.squares > 0) {
    atomicAdd(&report->lean.squares, lean.squares);
    atomicAdd(&report->lean.cubes, lean.cubes);
  }
}

template <typename L, int kBlock>
__global__ void unpack(const __grid_constant__ UnpackJob job) {
  if (own_row() < job.place.shape.rows) read_row<L, kBlock>(job, own_row(), threadIdx.x % 32, 32);
}

template <typename L>
PackEntries entries(int block) {
  return {reinterpret_cast<const void*>(block == 16 ? pack<L, 16> : pack<L, 32>),
          reinterpret_cast<const void*>(block == 16 ? unpack<L, 16> : unpack<L, 32>)};
}

}  // namespace

PackEntries pack_entries(Layout layout, int block) {
  return layout == Layout::kTiled ? entries<TiledLayout>(block) : entries<BlackwellLayout>(block);
}

}  // namespace anyfp4::core
