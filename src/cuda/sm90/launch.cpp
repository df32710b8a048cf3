#include "cuda/sm90/launch.h"

#include <array>
#include <bit>
#include <numeric>

#include "cuda/runtime.h"

namespace anyfp4::core {
namespace {

// Found through the runtime, so that the library loads on machines with no driver.
auto find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                              cudaEnableDefault),
             "finding cuTensorMapEncodeTiled");
  if (function == nullptr) fail(ANYFP4_DEVICE_ERROR, "the driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

int driver_version() {
  int version = 0;
  check_cuda(cudaDriverGetVersion(&version), "asking for the driver's version");
  return version;
}

// The engine counts weights in units of 8 bytes, to allow long boxes, and all else in units of 2.
struct Dimension {
  int64_t size;
  int64_t stride_bytes;
  int box;
};

// The first dimension is the contiguous one.
CUtensorMap map_of(const void* data, std::initializer_list<Dimension> dimensions,
                   CUtensorMapSwizzle swizzle) {
  static const auto encode = find_encoder();
  static const int driver = driver_version();
  std::array<cuuint64_t, 3> sizes{};
  std::array<cuuint64_t, 3> strides{};
  std::array<cuuint32_t, 3> box{};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  int64_t bytes = dimensions.begin()->stride_bytes;
  cuuint32_t rank = 0;
  for (const Dimension& dimension : dimensions) {
    sizes[rank] = dimension.size;
    strides[rank] = dimension.stride_bytes;
    box[rank++] = dimension.box;
    bytes += (dimension.size - 1) * dimension.stride_bytes;
  }
  CUtensorMap map{};
  const CUresult status = encode(
      &map, strides[0] == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT64, rank,
      const_cast<void*>(data), sizes.data(), &strides[1], box.data(), steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ANYFP4_DEVICE_ERROR, "CUDA failed while making a tensor map: error {}",
         static_cast<int>(status));
  }
  // Drivers up to 13.1 set a bit that is wrong for tensors under 128 KiB. CUTLASS clears it too.
  if (driver <= 13010 && bytes < int64_t{128} * 1024) map.opaque[1] &= ~(cuuint64_t{1} << 21);
  return map;
}

}  // namespace

WgmmaParams wgmma_params(const Launch& launch, const GemmStep& step, int group) {
  // The driver, unlike the runtime, doesn't give a new thread its context unasked.
  int device = 0;
  check_cuda(cudaGetDevice(&device), "finding the current GPU");
  check_cuda(cudaSetDevice(device), "selecting a GPU");

  const Kernel& kernel = *launch.kernel;
  const WgmmaLayout layout(kernel);
  const Geometry geometry = step.weights.geometry;
  const int64_t strip_bytes = TiledLayout::tile_offset(geometry, kStripRows, 0);
  const int64_t strips = int64_t{geometry.rows / kStripRows} * std::max(step.routing.experts, 1);
  const int stage_bytes = layout.stage_tiles * TiledLayout::tile_bytes(geometry.block);
  const int64_t row_blocks = launch.row_blocks(step.rows());
  const bool linear = step.stage == Stage::kLinear;
  WgmmaParams params{
      .weights =
          map_of(step.weights.data,
                 {{strip_bytes / 8, 8, stage_bytes / 8}, {strips, strip_bytes, kernel.row_warps}},
                 CU_TENSOR_MAP_SWIZZLE_NONE),
      .gemm = step,
      .group = static_cast<uint32_t>(group),
      .row_blocks = static_cast<uint32_t>(row_blocks),
      .wide_blocks = static_cast<int>(row_blocks - launch.narrow_blocks),
      .steps = ceil_div(step.inputs, step_columns(kernel)),
      .split_bits = std::countr_zero(static_cast<unsigned>(launch.k_blocks)),
      // Rows of FP8 are padded to whole steps.
      .gathers = !linear || (!kernel.is_fp8() && step.inputs % step_columns(kernel) != 0)};

  const int tokens = step.schedule.slots;
  const auto map_of_x = [&](int tile_tokens) {
    return map_of(step.x,
                  {{kInputRowBytes / 2, 2, kInputRowBytes / 2},
                   {tokens, (kernel.is_fp8() ? 1 : 2) * step.x_stride, round_up(tile_tokens, 8)},
                   {params.steps, kInputRowBytes, layout.stage_steps}},
                  CU_TENSOR_MAP_SWIZZLE_128B);
  };
  if (!params.gathers && tokens >= kernel.tokens) params.x[0] = map_of_x(kernel.tokens);
  if (!params.gathers && tokens % kernel.tokens != 0)
    params.x[1] = map_of_x(tokens % kernel.tokens);
  if (linear && reinterpret_cast<uintptr_t>(step.out) % 16 == 0 && step.out_stride % 8 == 0 &&
      step.outputs % 8 == 0) {
    params.stored_tokens = std::gcd(kernel.tokens / launch.k_blocks, WgmmaLayout::kBoxTokens);
    params.out = map_of(
        step.out,
        {{step.outputs, 2, kWarpgroupRows}, {tokens, 2 * step.out_stride, params.stored_tokens}},
        CU_TENSOR_MAP_SWIZZLE_128B);
  }
  return params;
}

}  // namespace anyfp4::core
