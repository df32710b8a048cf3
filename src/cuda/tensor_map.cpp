#include "cuda/tensor_map.h"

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

}  // namespace

void map_tensor(CUtensorMap& map, const void* data, std::initializer_list<Dimension> dimensions,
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
}

void map_weights(CUtensorMap& map, const Packed& weights, int experts, int box_rows,
                 int box_columns) {
  const Geometry geometry = weights.geometry;
  const int64_t strip_bytes = TiledLayout::tile_offset(geometry, kStripRows, 0);
  const int64_t strips = int64_t{geometry.rows / kStripRows} * experts;
  const int box_bytes = box_columns / 64 * TiledLayout::tile_bytes(geometry.block);
  map_tensor(map, weights.data,
             {{strip_bytes / 8, 8, box_bytes / 8}, {strips, strip_bytes, box_rows / kStripRows}},
             CU_TENSOR_MAP_SWIZZLE_NONE);
}

void map_bands(std::array<CUtensorMap, 2>& maps, const Packed& weights, int experts,
               int box_columns) {
  constexpr int kRows = BlackwellLayout::kRowMultiple;
  const auto [rows, columns, block] = weights.geometry;
  const int64_t band_scales = int64_t{kRows} * columns / block;
  map_tensor(maps[0], weights.data,
             {{columns / 4, 2, box_columns / 4},
              {rows, columns / 2, kRows},
              {experts, weights.expert_bytes, 1}},
             box_columns == 256 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B);
  map_tensor(maps[1], weights.scales,
             {{band_scales / 8, 8, kRows * box_columns / block / 8},
              {rows / kRows, band_scales, 1},
              {experts, weights.expert_scale_bytes, 1}},
             CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace anyfp4::core
