// A linear layer's NVFP4 GEMM on two SMs to a tile of 256 tokens and 256 rows. Each SM loads half
// of both operands and the MMA reads its partner's weights, so a product takes half the bytes from
// L2 that it does in the grouped GEMM. The host knows the shape, so nothing describes it first.

#include "families/sm100/collectives.cuh"
#include "pack/fp8_order.h"

namespace anyfp4::core::sm100 {
namespace {

using Operand = cutlass::nv_float4_t<Fp4>;
using Tile = cute::Shape<cute::Int<kPairTile>, cute::Int<kPairTile>, cute::_256>;
using BlockTile = cute::Shape<cute::Int<kPairTile / 2>, cute::Int<kPairTile>, cute::_256>;
using Cluster = cute::Shape<cute::_2, _1, _1>;

// The two sets of sums overlap by one step of the epilogue, which frees as many columns of tensor
// memory for the 48 of scales. CUTLASS's own step of 128 would spill the rows' scales and bias.
using Step = cute::Shape<cute::_128, cute::_64>;

// Weights in place have one scale for all their rows.
using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm100, cutlass::arch::OpClassBlockScaledTensorOp, Tile, Cluster, Step, float,
    float, void, RowMajor, 8, Sum, RowMajor, 8, cutlass::epilogue::TmaWarpSpecialized2Sm,
    Finished<ForToken<BlockTile, float>, ForRow<BlockTile, float, bool>,
             ForRow<BlockTile, float>>>::CollectiveOp;
using MainLoop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm100, cutlass::arch::OpClassBlockScaledTensorOp, Operand, RowMajor, 32, Operand,
    ColumnMajor, 32, float, Tile, Cluster,
    cutlass::gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>,
    cutlass::gemm::KernelTmaWarpSpecialized2SmNvf4Sm100>::CollectiveOp;
using Shape = cute::Shape<int, int, int, int>;  // M, N, K and a batch of one
using Kernel = cutlass::gemm::kernel::GemmUniversal<Shape, MainLoop, Epilogue>;
static_assert(cute::is_same_v<Kernel::CtaShape_MNK, BlockTile>);

// Tiles are taken in bands. A band's part of one operand stays in L2 while the other goes by, so
// that one is read from memory once for each band, not for each tile. At 8 tiles Thor's memory,
// which is the slowest beside its MMAs, is busy for half of their time.
int band_tiles(int columns, const Gpu& gpu) {
  const int64_t tile_bytes = kPairTile * quantized_row_bytes(InputFormat::kNvfp4, columns);
  return static_cast<int>(std::clamp<int64_t>(gpu.reused_bytes / tile_bytes, 1, 8));
}

const char* launch(const GroupedStep& step, const Gpu& gpu, void* stream) {
  const GemmStep& gemm = step.gemm;
  const Packed& weights = gemm.weights;
  const int columns = weights.geometry.columns;
  const Shape shape{gemm.schedule.slots, round_up(gemm.rows(), 8), columns, 1};
  Kernel::Arguments given{cutlass::gemm::GemmUniversalMode::kGemm, shape};

  using Scales = MainLoop::Sm1xxBlkScaledConfig;
  const auto point = []<typename T>(T*& to, auto* from) { to = reinterpret_cast<T*>(from); };
  auto& main_loop = given.mainloop;
  point(main_loop.ptr_A, gemm.x);
  point(main_loop.ptr_B, weights.expert_data(0));
  point(main_loop.ptr_SFA, step.x_block_scales);
  point(main_loop.ptr_SFB, weights.expert_block_scales(0));
  main_loop.dA = main_loop.dB = {columns, {}, 0};
  main_loop.layout_SFA = Scales::tile_atom_to_shape_SFA(shape);
  main_loop.layout_SFB = Scales::tile_atom_to_shape_SFB(shape);

  const bool each_row = !weights.has_expert_scales<BlackwellLayout>();
  given.epilogue.thread = {{{gemm.x_scales}, {}, {}},
                           {weights.row_scale<BlackwellLayout>(0, 0), 0, {{}, each_row, {}}},
                           {weights.bias},
                           {}};
  point(given.epilogue.ptr_D, step.sums);
  given.epilogue.dD = {step.sums_stride, {}, 0};
  given.scheduler.max_swizzle_size = band_tiles(columns, gpu);
  if (!Kernel::can_implement(given)) return "it refuses the layer's shape";
  return launch_kernel<Kernel>(given, nullptr, 0, stream);
}

}  // namespace

Tcgen05 dense_gemm() {
  return {reinterpret_cast<const void*>(cutlass::device_kernel<Kernel>), Kernel::SharedStorageSize,
          launch};
}

}  // namespace anyfp4::core::sm100
