// What the two GEMMs on CUTLASS's tcgen05 collectives share. Tokens are M, the weights' rows are N,
// and the output is always BF16, which has FP32's range.
#pragma once

#if defined(__CUDA_ARCH__) && __CUDA_ARCH_FAMILY_SPECIFIC__ / 100 != 10 && \
    __CUDA_ARCH_FAMILY_SPECIFIC__ / 100 != 11
#error "For any other target CUTLASS compiles a kernel that only traps"
#endif

#include <cuda.h>
#include <cuda_runtime_api.h>

// CUTLASS 4.3 calls this one driver function directly, which would make the library need libcuda.
#define cuDriverGetVersion(version) static_cast<CUresult>(cudaDriverGetVersion(version))

#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cuda/tiles.h"
#include "families/sm100/steps.h"

namespace anyfp4::core::sm100 {

namespace fusion = cutlass::epilogue::fusion;
using cute::_0;
using cute::_1;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

using Fp4 = cutlass::float_e2m1_t;
using Sum = cutlass::bfloat16_t;

// A group's first token has any alignment.
template <typename BlockTile, typename Floats>
using ForToken = fusion::Sm90ColBroadcast<0, BlockTile, Floats, float, cute::Stride<_1, _0, _0>, 1>;

// With a `Step` of bool, the kernel's arguments may give all rows one value.
template <typename BlockTile, typename Floats, typename Step = _1>
using ForRow = fusion::Sm90RowBroadcast<0, BlockTile, Floats, float, cute::Stride<_0, Step, _0>>;

// sum x the token's scale x the row's scale + bias
constexpr auto kRound = cutlass::FloatRoundStyle::round_to_nearest;
template <typename TokenScale, typename RowScale, typename Bias>
using Finished =
    fusion::Sm90EVT<fusion::Sm90Compute<cutlass::homogeneous_multiply_add, Sum, float, kRound>,
                    fusion::Sm90EVT<fusion::Sm90Compute<cutlass::multiplies, float, float, kRound>,
                                    TokenScale, fusion::Sm90AccFetch>,
                    RowScale, Bias>;

// Never with dependent launch: CUTLASS 4.3 reads some arguments' memory before its wait, and on
// SM110 has no wait at all. Returns why it failed, or null.
template <typename Kernel>
const char* launch_kernel(const typename Kernel::Arguments& arguments, void* workspace,
                          size_t workspace_bytes, void* stream) {
  static_assert(Kernel::SharedStorageSize <= kLargeSharedBytes);
  if (Kernel::get_workspace_size(arguments) > workspace_bytes) {
    return "it needs more workspace than anyfp4 gives it";
  }
  auto params = Kernel::to_underlying_arguments(arguments, workspace);
  const cutlass::Status status = cutlass::gemm::device::GemmUniversalAdapter<Kernel>::run(
      params, static_cast<cudaStream_t>(stream));
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}

}  // namespace anyfp4::core::sm100
