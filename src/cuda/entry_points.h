// The entry points of the passes that families share, and what their launcher must know about them.
#pragma once

#include "layer/logits.h"
#include "layer/router.h"
#include "layer/steps.h"
#include "pack/fp8_order.h"

namespace anyfp4::core {

// Takes a LogitsStep. Blocks are (32, kLogitsWarps), with tiles of experts along x.
constexpr int kLogitsTokens = 16;
constexpr int kLogitsExperts = 8;
constexpr int kLogitsWarps = 16;
const void* logits_entry(Dtype dtype);

// Takes a RouteStep. Blocks are (32, kRouteTokens).
constexpr int kRouteTokens = 4;
const void* route_entry(Dtype dtype);

// The same where block_can_route(), with a block of that many warps to a token. Smaller ones would
// crowd onto the few SMs that the router's GEMM leaves idle.
constexpr int kRouteWarps = 16;
const void* block_route_entry();

// Takes an InputStep. One block to a token.
constexpr int kInputThreads = 256;
const void* input_entry(Dtype dtype);

// Takes a QuantizeStep. Blocks are (threads to a row, rows), at most kQuantizeThreads.
constexpr int kQuantizeThreads = 512;
constexpr int kQuantizeStaticBytes = 64;
constexpr int quantize_shared_bytes(InputFormat format, int threads) {
  return format == InputFormat::kFp8 ? threads / 32 * kFp8GroupsBytes : 0;
}
const void* quantize_entry(Dtype dtype, int block);
const void* quantize_blocks_entry(Dtype dtype, InputFormat format);

// Both take a SortStep, in sort_blocks() blocks of whole warps, up to kSortThreads. If there are
// several, they count first.
const void* count_entry();
const void* sort_entry();

// The same in one block, where is_short_sort().
const void* short_sort_entry();

// Takes a SumStep. One block to sum_columns() columns of a token, tokens along x.
constexpr int kSumThreads = 128;
constexpr int sum_columns(Partials form) { return (form == Partials::kBf16 ? 8 : 4) * kSumThreads; }
// A thread has so many rows in flight: the least that cover top_k, since an SM then holds more
// blocks.
inline constexpr std::array kSumBatches = {4, 8, 12};
const void* sum_entry(Dtype dtype, Partials form, int top_k);

// Takes a SumStep, and zeroes its output for an atomic sum. It must follow the sort.
constexpr int kClearThreads = 256;
const void* clear_entry();

// One warp to a row.
constexpr int kPackThreads = 128;
struct PackEntries {
  const void* pack;    // takes a PackJob, a PackReport* and the number of the job's first row
  const void* unpack;  // takes an UnpackJob
};
PackEntries pack_entries(Layout layout, int block);

}  // namespace anyfp4::core
