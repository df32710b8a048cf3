#include "plan/refusals.h"

#include "format/block_scaled.h"
#include "pack/lean.h"
#include "pack/packed.h"

namespace anyfp4::core {
namespace {

const char* block_scaled_refusal(const Kernel& kernel, const Problem& problem) {
  if (!is_block_scaled(kernel.input)) return nullptr;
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
  return nullptr;
}

const char* layout_refusal(const Traits& traits, Layout layout) {
  if (traits.only_layout.value_or(layout) == layout) return nullptr;
  return traits.only_layout == Layout::kBlackwell ? "it reads only the blackwell layout"
                                                  : "it reads only the tiled layout";
}

const char* span_refusal(const Kernel& kernel, const Problem& problem) {
  if (kernel.is_fp8() && problem.scale_span > kWidestFp8Span) {
    return "a row's scales lie more than 2^11 apart, which FP8 weights can't hold";
  }
  if (problem.scale_span > kWidestBf16Span) {
    return "a row's scales lie more than 2^64 apart, or leave FP32's range with the global scale";
  }
  if (!kernel.quantizes() && problem.dtype == Dtype::kFp16 &&
      problem.scale_span > kWidestFp16Span) {
    return "a row's scales lie more than 2^24 apart, which FP16 weights can't hold";
  }
  return nullptr;
}

// The estimates don't see what sets the smallest tiles apart: more warps to an SM, and fewer copies
// of x.
const char* size_drawback(const Kernel& kernel, const Problem& problem, const Device& device) {
  constexpr int kFewest = 2;
  if (problem.tokens > kFewest) {
    return kernel.tokens <= kFewest ? "it is for one or two tokens" : nullptr;
  }
  const auto takes_its_place = [&](const Kernel& other) {
    return other.tokens == kFewest && device.tuning[other].verdict != Verdict::kDropped &&
           refusal(other, problem, device) == nullptr;
  };
  return kernel.tokens > kFewest &&
                 std::any_of(all_kernels().begin(), all_kernels().end(), takes_its_place)
             ? "it is for over two tokens"
             : nullptr;
}

}  // namespace

const char* device_refusal(const Kernel& kernel, const Device& device) {
  if (traits_of(kernel).on_gpu != device.is_gpu()) {
    return device.is_gpu() ? "it runs on the CPU" : "it runs on a GPU";
  }
  if (device.is_gpu() && device.capability < 80) return "the GPU must be sm_80 or later";
  return kernel.family->device_refusal(kernel, device);
}

const char* device_refusal(const Kernel& kernel, Layout layout, const Device& device) {
  if (const char* reason = device_refusal(kernel, device)) return reason;
  return layout_refusal(traits_of(kernel), layout);
}

const char* refusal(const Kernel& kernel, const Problem& problem, const Device& device) {
  if (problem.dtype > Dtype::kFp32) return "activations must be floating point";
  if (const char* reason = device_refusal(kernel, device)) return reason;
  const Traits traits = traits_of(kernel);
  if (traits.on_gpu && problem.dtype == Dtype::kFp32) {
    return "GPUs take BF16 or FP16 activations, not FP32";
  }
  if (traits.serves == Serves::kMoeOnly && !problem.is_moe()) return "it is for MoE layers";
  if (traits.serves == Serves::kLinearOnly && problem.is_moe() &&
      kernel.family->substitute(kernel, problem) == nullptr) {
    return "it is for linear layers";
  }
  if (problem.batch_invariant && !traits.batch_invariant) {
    return "the layer is batch-invariant, and this kernel sums in another order";
  }
  if (problem.adapted && !traits.takes_adapter) return "it takes no addend or intermediate";
  if (kernel.precision() > problem.precision) {
    return problem.precision == Precision::kA16 ? "the layer allows only 16-bit activations"
                                                : "the layer doesn't allow FP4 activations";
  }
  if (const char* reason = block_scaled_refusal(kernel, problem)) return reason;
  if (const char* reason = kernel.family->refusal(kernel, problem)) return reason;
  // Late, since the layout follows from the conditions above.
  if (const char* reason = layout_refusal(traits, problem.layout)) return reason;
  return traits.last_resort ? nullptr : span_refusal(kernel, problem);
}

const char* atomic_sum_refusal(const Plan& plan, const Problem& problem) {
  if (!problem.is_moe()) return "it is a linear layer";
  if (!traits_of(plan.kernel()).sums_atomically) return "this kernel has no atomic sum";
  if (problem.dtype != Dtype::kBf16) return "only BF16 is summed atomically";
  if (!plan.arithmetic.rounds_partials) return "a wide shared expert's pieces stay in FP32";
  // The router's weight joins a token's scale, which the bias doesn't meet.
  return problem.has_down_bias ? "the down projection has a bias" : nullptr;
}

const char* lean_drawback(const Kernel& kernel, const Problem& problem, const Device& device) {
  constexpr int kFirstWithFullSums = 100;
  return kernel.is_fp8() && device.capability < kFirstWithFullSums && problem.lean > kMostFp8Lean
             ? "the weights lean to one sign, so this GPU's FP8 sums could come out too low"
             : nullptr;
}

const char* drawback(const Kernel& kernel, const Problem& problem, const Device& device) {
  if (traits_of(kernel).last_resort) return "it is only for layers that no other kernel can hold";
  const KernelRecord& record = device.tuning[kernel];
  if (record.verdict == Verdict::kDropped) return record.reason.c_str();
  if (record.verdict == Verdict::kUntested && needs_admission(kernel)) {
    return "it awaits admission by `anyfp4 tune`";
  }
  if (const char* reason = lean_drawback(kernel, problem, device)) return reason;
  // No timing has shown that quantizing by blocks pays there.
  constexpr int kMostDecodeTokens = 16;
  if (is_block_scaled(kernel.input) && problem.tokens <= kMostDecodeTokens) {
    return "decode stays at 16 bits";
  }
  if (traits_of(kernel).serves == Serves::kLinearOnly && problem.is_moe()) {
    return "the experts kernels replace it for an MoE";
  }
  return size_drawback(kernel, problem, device);
}

}  // namespace anyfp4::core
