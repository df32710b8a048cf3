// Packs one matrix, a warp to a row.

#include "cuda/images.h"

namespace anyfp4::core {
namespace {

template <typename L, int kBlock>
__global__ void pack(const __grid_constant__ PackJob job, PackReport* report) {
  const int lane = threadIdx.x % 32;
  const int row = blockIdx.x * (kPackThreads / 32) + threadIdx.x / 32;
  if (row >= job.shape.rows) return;

  RowScan scan = scan_row(job, row, lane, 32);
  scan.lowest = __reduce_min_sync(~0U, scan.lowest);
  scan.highest = __reduce_max_sync(~0U, scan.highest);
  if (scan.illegal) atomicMin(&report->illegal_row, row);
  const RowShift shift = shift_of(job, scan);
  if (lane == 0 && shift.span > 0) atomicMax(&report->scale_span, shift.span);
  write_row<L, kBlock>(job, row, shift, lane, 32);
}

template <typename L>
const void* entry(int block) {
  return reinterpret_cast<const void*>(block == 16 ? pack<L, 16> : pack<L, 32>);
}

}  // namespace

const void* pack_entry(Layout layout, int block) {
  return layout == Layout::kTiled ? entry<TiledLayout>(block) : entry<BlackwellLayout>(block);
}

}  // namespace anyfp4::core
