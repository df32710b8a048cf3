#include "cuda/entry_points.h"

#include "cuda/images.h"
#include "cuda/sm100/launch.h"
#include "cuda/sm90/experts/launch.h"
#include "cuda/sm90/launch.h"

namespace anyfp4::core {
namespace {

template <int kBlock>
const GemmEntries& entries_for(const Kernel& kernel, Layout layout, Dtype dtype, bool with_sum) {
  if constexpr (ANYFP4_WITH_SM90_16) {
    if (kernel.family == Family::kWgmma) return wgmma_entries<kBlock>(dtype);
    if (kernel.family == Family::kExperts) return experts_entries<kBlock>(dtype);
  }
  if constexpr (ANYFP4_WITH_SM120) {
    if (kernel.family == Family::kSm120) return sm120_entries(dtype);
  }
  if constexpr (ANYFP4_WITH_SM89) {
    if (kernel.is_fp8()) return sm89_entries(kBlock, dtype);
  }
  if (layout == Layout::kTiled) {
    return with_sum ? down_and_sum_entries<TiledLayout, kBlock>(dtype)
                    : gemm_entries<TiledLayout, kBlock>(dtype);
  }
  return with_sum ? down_and_sum_entries<BlackwellLayout, kBlock>(dtype)
                  : gemm_entries<BlackwellLayout, kBlock>(dtype);
}

}  // namespace

const void* entry_for(const Kernel& kernel, const Packed& weights, Dtype dtype, bool with_sum) {
  const auto entries = weights.geometry.block == 16 ? entries_for<16> : entries_for<32>;
  return entries(kernel, weights.layout, dtype, with_sum)[index_of(kernel)];
}

const void* quantize_entry_for([[maybe_unused]] InputFormat format,
                               [[maybe_unused]] int weight_block, [[maybe_unused]] Dtype dtype) {
  if constexpr (ANYFP4_WITH_QUANTIZE) {
    if (format == InputFormat::kFp8) return quantize_entry(dtype, weight_block);
  }
  if constexpr (ANYFP4_WITH_QUANTIZE_BLOCKS) {
    if (is_block_scaled(format)) return quantize_blocks_entry(dtype, format);
  }
  return nullptr;
}

GroupedKernels grouped_kernels([[maybe_unused]] InputFormat format, [[maybe_unused]] Dtype dtype,
                               const Device& device) {
  GroupedKernels kernels;
  if constexpr (ANYFP4_WITH_GROUPS) kernels = {describe_entry(format), finish_entry(dtype)};
  if (device.is_twin) {
    if constexpr (ANYFP4_WITH_STAND_IN) kernels.gemm = stand_in_entry(format);
    return kernels;
  }
#if ANYFP4_WITH_TCGEN05_NVFP4
  visit_block_scaled(format, [&]<InputFormat kInput>() {
    kernels.gemm = Tcgen05<kInput>::entry();
    kernels.shared_bytes = Tcgen05<kInput>::shared_bytes();
    kernels.launch = Tcgen05<kInput>::launch;
  });
#endif
  return kernels;
}

std::vector<std::pair<const void*, int>> gemm_entries_for(const Kernel& kernel,
                                                          const Packed& weights, Dtype dtype,
                                                          const Device& device) {
  if (kernel.family == Family::kTcgen05) {
    const GroupedKernels own = grouped_kernels(kernel.input, dtype, device);
    return {{own.describe, 0}, {own.gemm, own.shared_bytes}, {own.finish, 0}};
  }
  std::vector entries = {std::pair{entry_for(kernel, weights, dtype), shared_limit(kernel)}};
  if (kernel.family == Family::kPerSlot) {
    entries.emplace_back(entry_for(kernel, weights, dtype, true), shared_limit(kernel));
  }
  return entries;
}

}  // namespace anyfp4::core
