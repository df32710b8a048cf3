// A grouped, block-scaled GEMM on one SM to a tile. A linear layer is one group.
//
// Each instance takes minutes to compile, so there is one for each format. Together they take half
// as long as in separate files. A tile of 128 tokens is mostly padding for a quiet expert, but such
// a tile waits for its weights anyway.

#include "families/sm100/collectives.cuh"
// The order matters: these need the one above.
#include <cutlass/gemm/group_array_problem_shape.hpp>

#include "families/sm100/groups.cuh"

namespace anyfp4::core::sm100 {

template <InputFormat kInput>
struct Collectives {
  static constexpr bool kNvfp4 = kInput == InputFormat::kNvfp4;
  static constexpr bool kFp8 = kInput == InputFormat::kMxfp8;
  using Weight = std::conditional_t<kNvfp4, cutlass::nv_float4_t<Fp4>, cutlass::mx_float4_t<Fp4>>;
  using Input = std::conditional_t<kFp8, cutlass::mx_float8_t<cutlass::float_e4m3_t>, Weight>;
  using Tile = cute::Shape<cute::_128, cute::_128, cute::Int<128 * 8 / bits_of(kInput)>>;
  using Cluster = cute::Shape<_1, _1, _1>;
  using Schedule = std::conditional_t<
      kNvfp4, cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100,
      std::conditional_t<kFp8, cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf8f6f4Sm100,
                         cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf4Sm100>>;

  // CUTLASS 4.4 adds a __syncwarp() before this one updates a tensor map. Here the warp is together
  // already: with that added, nvcc 13.0 emits a NOP for it.
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassBlockScaledTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, RowMajor*, 8, Sum,
      RowMajor*, 8, cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm,
      Finished<ForToken<Tile, float*>, ForRow<Tile, float*>, ForRow<Tile, float*>>>::CollectiveOp;
  using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassBlockScaledTensorOp, Input, RowMajor*,
      128 / bits_of(kInput), Weight, ColumnMajor*, kFp8 ? 128 : 32, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      Schedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<GroupShape>,
                                                      MainLoop, Epilogue>;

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
Tcgen05 grouped_gemm() {
  using Gemm = Collectives<kInput>;
  using Kernel = typename Gemm::Kernel;
  return {reinterpret_cast<const void*>(cutlass::device_kernel<Kernel>), Kernel::SharedStorageSize,
          [](const GroupedStep& step, const Gpu& gpu, void* stream) {
            const Groups<kInput> groups(step);
            return launch_kernel<Kernel>(Gemm::arguments(groups, gpu.sm_count), groups.tensor_maps,
                                         size_t{kTensorMapBytesPerSm} * gpu.sm_count, stream);
          }};
}

template Tcgen05 grouped_gemm<InputFormat::kMxfp8>();
template Tcgen05 grouped_gemm<InputFormat::kNvfp4>();
template Tcgen05 grouped_gemm<InputFormat::kMxfp4>();

}  // namespace anyfp4::core::sm100
