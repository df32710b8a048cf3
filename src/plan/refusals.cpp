#include "plan/refusals.h"

#include <climits>

namespace anyfp4::core {
namespace {

// The widest scale span whose weights the 16-bit kernels hold. FP16's subnormals end 24 binades
// down. BF16 reaches further, but its products must also stay clear of FP32's subnormals, as must
// those of the block-scaled MMAs.
constexpr int kWidestFp16Span = 24;
constexpr int kWidestBf16Span = 64;
// Up to here MXFP4 weights are normal FP8 numbers, and NVFP4's lose at most one more bit.
constexpr int kWidestFp8Span = 11;

// The per-slot kernel reads an expert once for each token that chose it.
constexpr int kMostPerSlotTokens = 16;

const char* architecture_refusal(const Kernel& kernel, const Device& device) {
  if (kernel.is_hopper()) {
    if (device.capability != 90) return "it is for sm_90";
    if (device.image != "sm_90") return "this build has no code for sm_90";
  } else if (kernel.family == Family::kSm120) {
    if (device.capability / 10 != 12) return "it is for sm_120 and sm_121";
    if (!device.has_family_image()) return "this build has no code for sm_120f";
  } else if (kernel.family == Family::kTcgen05) {
    if (!device.has_tcgen05()) return "it is for sm_100, sm_103 and sm_110";
    if (!device.has_family_image()) return "this build has no code for the GPU's family";
    if (!device.has_cutlass) return "this build was made without CUTLASS";
  } else if (kernel.is_fp8() && !device.has_fp8_mma_sync()) {
    return "it is for sm_89, sm_120 and sm_121, in a build with their code";
  }
  return nullptr;
}

const char* native_refusal(const Kernel& kernel, const Problem& problem) {
  const auto suits = [&](const WeightShape& shape) {
    return shape.format == weight_format(kernel.input) && shape.block == block_of(kernel.input);
  };
  if (!suits(problem.first) || (problem.is_moe() && !suits(problem.down))) {
    return kernel.input == InputFormat::kNvfp4 ? "it takes NVFP4 weights in blocks of 16"
                                               : "it takes MXFP4 weights";
  }
  const auto is_whole = [](const WeightShape& shape) {
    return shape.rows % BlackwellLayout::kRowMultiple == 0 &&
           shape.columns % BlackwellLayout::kColumnMultiple == 0;
  };
  if (problem.in_place && !(is_whole(problem.first) && is_whole(problem.down))) {
    return "it reads weights in place only if their sizes are multiples of 128";
  }
  const auto scales = [&](const WeightShape& shape) {
    return round_up(std::max(shape.rows, problem.slots()), BlackwellLayout::kRowMultiple) *
           block_scales_in_row(kernel.input, shape.columns);
  };
  if (kernel.family == Family::kTcgen05 &&
      std::max(scales(problem.first), scales(problem.down)) > INT_MAX) {
    return "CUTLASS counts a matrix's scales in 32 bits";
  }
  return nullptr;
}

const char* span_refusal(const Kernel& kernel, const Problem& problem) {
  if (kernel.is_fp8() && problem.scale_span > kWidestFp8Span) {
    return "a row's scales lie more than 2^11 apart, which FP8 weights can't hold";
  }
  if (kernel.family == Family::kScalar) return nullptr;
  if (problem.scale_span > kWidestBf16Span) {
    return "a row's scales lie more than 2^64 apart, or leave FP32's range with the global scale";
  }
  if (!kernel.quantizes() && problem.dtype == Dtype::kFp16 &&
      problem.scale_span > kWidestFp16Span) {
    return "a row's scales lie more than 2^24 apart, which FP16 weights can't hold";
  }
  return nullptr;
}

}  // namespace

Launch smallest_launch(const Kernel& kernel) {
  if (kernel.family == Family::kDecode) return {&kernel, 4, 1};
  if (kernel.family == Family::kPerSlot) return {&kernel, kMostPerSlotWarps, 1};
  return {&kernel, kernel.row_warps, kernel.k_warps};
}

bool fits(const Launch& launch, int tile_tokens, const Device& device) {
  return shared_bytes(launch, tile_tokens) <=
         std::min(device.shared_bytes_per_block, shared_limit(*launch.kernel));
}

const char* device_refusal(const Kernel& kernel, const Device& device) {
  if (kernel.family == Family::kCpu) return device.is_gpu() ? "it runs on the CPU" : nullptr;
  if (!device.is_gpu()) return "it runs on a GPU";
  if (device.capability < 80) return "the GPU must be sm_80 or later";
  if (const char* reason = architecture_refusal(kernel, device)) return reason;
  if (!fits(smallest_launch(kernel), kernel.tokens, device)) {
    return "it needs more shared memory than the GPU gives a block";
  }
  return nullptr;
}

const char* device_refusal(const Kernel& kernel, Layout layout, const Device& device) {
  if (const char* reason = device_refusal(kernel, device)) return reason;
  if ((kernel.is_hopper() || kernel.is_fp8()) && layout != Layout::kTiled) {
    return "it reads only the tiled layout";
  }
  if (kernel.is_native() && layout != Layout::kBlackwell) {
    return "it reads only the blackwell layout, which layers get after `anyfp4 tune`";
  }
  return nullptr;
}

const char* refusal(const Kernel& kernel, const Problem& problem, const Device& device) {
  if (problem.dtype > Dtype::kFp32) return "activations must be floating point";
  if (const char* reason = device_refusal(kernel, device)) return reason;
  if (kernel.family == Family::kCpu) return nullptr;
  if (problem.dtype == Dtype::kFp32) return "GPUs take BF16 or FP16 activations, not FP32";
  if (kernel.is_for_moe() && !problem.is_moe()) return "it is for MoE layers";
  if (kernel.family == Family::kPerSlot) {
    if (problem.tokens > kMostPerSlotTokens) return "it takes at most 16 tokens";
    if (problem.top_k > kMostPerSlotWarps) return "it takes a top-k of at most 32";
  }
  if (kernel.precision() > problem.precision) {
    return problem.precision == Precision::kA16 ? "the layer allows only 16-bit activations"
                                                : "the layer doesn't allow FP4 activations";
  }
  if (const char* reason = kernel.is_native() ? native_refusal(kernel, problem) : nullptr) {
    return reason;
  }
  // Late, since the layout follows from the conditions above.
  if (const char* reason = device_refusal(kernel, problem.layout, device)) return reason;
  return span_refusal(kernel, problem);
}

const char* drawback(const Kernel& kernel, const Problem& problem, const Device& device) {
  if (kernel.family == Family::kScalar) {
    return "it is only for layers that no other kernel can hold";
  }
  if (kernel.family == Family::kCpu) return nullptr;
  const KernelRecord& record = device.tuning[index_of(kernel)];
  if (record.verdict == Verdict::kDropped) return record.reason.c_str();
  if (kernel.is_native() && record.verdict == Verdict::kUntested) {
    return "it awaits admission by `anyfp4 tune`";
  }
  // No timing has shown that quantizing pays there.
  constexpr int kMostDecodeTokens = 16;
  if (kernel.is_native() && problem.tokens <= kMostDecodeTokens) return "decode stays at 16 bits";
  if (kernel.family == Family::kWgmma && problem.is_moe()) {
    return "the experts kernels replace it for an MoE";
  }
  // The model doesn't see what sets the smallest apart: more warps to an SM, and fewer copies of x.
  constexpr int kFewest = 2;
  const bool few = problem.tokens <= kFewest;
  if (kernel.tokens <= kFewest && !few) return "it is for one or two tokens";
  constexpr size_t kSmallest = 2;
  static_assert(kKernels[kSmallest].family == Family::kDecode &&
                kKernels[kSmallest].tokens == kFewest);
  if (kernel.tokens > kFewest && few && device.tuning[kSmallest].verdict != Verdict::kDropped) {
    return "it is for over two tokens";
  }
  return nullptr;
}

}  // namespace anyfp4::core
