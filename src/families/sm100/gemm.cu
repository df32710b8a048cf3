// A grouped, block-scaled GEMM on CUTLASS's tcgen05 collectives. A linear layer is one group.
//
// Each instance takes minutes to compile, so there is one for each format, and the build compiles
// this file once for each. It always writes BF16, which has FP32's range. Tokens are M: a tile of
// 128 is mostly padding for a quiet expert, but such a tile waits for its weights anyway.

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
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cuda/tiles.h"
#include "families/sm100/groups.cuh"
#include "families/sm100/steps.h"

namespace anyfp4::core::sm100 {

namespace fusion = cutlass::epilogue::fusion;
using cute::_0;
using cute::_1;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

template <InputFormat kInput>
struct Collectives {
  static constexpr bool kNvfp4 = kInput == InputFormat::kNvfp4;
  static constexpr bool kFp8 = kInput == InputFormat::kMxfp8;
  using Fp4 = cutlass::float_e2m1_t;
  using Weight = std::conditional_t<kNvfp4, cutlass::nv_float4_t<Fp4>, cutlass::mx_float4_t<Fp4>>;
  using Input = std::conditional_t<kFp8, cutlass::mx_float8_t<cutlass::float_e4m3_t>, Weight>;
  using Sum = cutlass::bfloat16_t;
  using Tile = cute::Shape<cute::_128, cute::_128, cute::Int<128 * 8 / bits_of(kInput)>>;
  using Cluster = cute::Shape<_1, _1, _1>;
  using Schedule = std::conditional_t<
      kNvfp4, cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100,
      std::conditional_t<kFp8, cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf8f6f4Sm100,
                         cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf4Sm100>>;

  // sum x the token's scale x the row's scale + bias. A group's first token has any alignment.
  static constexpr auto kRound = cutlass::FloatRoundStyle::round_to_nearest;
  using ForToken = fusion::Sm90ColBroadcast<0, Tile, float*, float, cute::Stride<_1, _0, _0>, 1>;
  using ForRow = fusion::Sm90RowBroadcast<0, Tile, float*, float, cute::Stride<_0, _1, _0>>;
  using Scaled = fusion::Sm90EVT<fusion::Sm90Compute<cutlass::multiplies, float, float, kRound>,
                                 ForToken, fusion::Sm90AccFetch>;
  using Finished =
      fusion::Sm90EVT<fusion::Sm90Compute<cutlass::homogeneous_multiply_add, Sum, float, kRound>,
                      Scaled, ForRow, ForRow>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassBlockScaledTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, RowMajor*, 8, Sum,
      RowMajor*, 8, cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm, Finished>::CollectiveOp;
  using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassBlockScaledTensorOp, Input, RowMajor*,
      128 / bits_of(kInput), Weight, ColumnMajor*, kFp8 ? 128 : 32, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      Schedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<GroupShape>,
                                                      MainLoop, Epilogue>;
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  static_assert(Kernel::SharedStorageSize <= kLargeSharedBytes);

  // Only the pointers to elements are cast, so the compiler checks the strides and layouts.
  static typename Kernel::Arguments arguments(const Groups<kInput>& groups, int sm_count) {
    typename Kernel::Arguments given{cutlass::gemm::GemmUniversalMode::kGrouped,
                                     {groups.count, groups.shapes}};
    const auto point = []<typename T>(T**& to, auto** from) { to = reinterpret_cast<T**>(from); };
    auto& main_loop = given.mainloop;
    point(main_loop.ptr_A, groups.x);
    point(main_loop.ptr_B, groups.weights);
    point(main_loop.ptr_SFA, groups.x_blocks);
    point(main_loop.ptr_SFB, groups.weight_blocks);
    main_loop.dA = main_loop.dB = groups.input_strides;
    main_loop.layout_SFA = groups.x_block_layouts;
    main_loop.layout_SFB = groups.weight_block_layouts;
    given.epilogue.thread = {{{groups.x_scales}, {}, {}}, {groups.row_scales}, {groups.bias}, {}};
    point(given.epilogue.ptr_D, groups.sums);
    given.epilogue.dD = groups.sums_strides;
    given.hw_info.sm_count = sm_count;
    return given;
  }
};

template <InputFormat kInput>
const void* Tcgen05<kInput>::entry() {
  return reinterpret_cast<const void*>(
      cutlass::device_kernel<typename Collectives<kInput>::Kernel>);
}

template <InputFormat kInput>
int Tcgen05<kInput>::shared_bytes() {
  return Collectives<kInput>::Kernel::SharedStorageSize;
}

// Never with dependent launch: CUTLASS 4.3 reads the descriptors before its wait, and on SM110 has
// no wait at all.
template <InputFormat kInput>
const char* Tcgen05<kInput>::launch(const GroupedStep& step, int sm_count, void* stream) {
  using Gemm = Collectives<kInput>;
  const Groups<kInput> groups(step);
  const auto arguments = Gemm::arguments(groups, sm_count);
  if (Gemm::Kernel::get_workspace_size(arguments) > size_t{kTensorMapBytesPerSm} * sm_count) {
    return "it needs more workspace than anyfp4 gives it";
  }
  auto params = Gemm::Kernel::to_underlying_arguments(arguments, groups.tensor_maps);
  const cutlass::Status status = Gemm::Adapter::run(params, static_cast<cudaStream_t>(stream));
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}

template struct Tcgen05<InputFormat::ANYFP4_INPUT>;

}  // namespace anyfp4::core::sm100
