#include "harness/workbench.h"

#include <algorithm>
#include <cmath>

#include "format/block_scaled.h"
#include "format/names.h"

namespace anyfp4::core {
namespace {

constexpr int64_t kTopK = 4;
constexpr int64_t kLargeExperts = 32;
constexpr int64_t kComparedTokens = 40;
constexpr int kMostDecodeTokens = 8;  // Smaller tiles are never chosen for a long batch.
constexpr double kTimingBudgetUs = 10000;

std::vector<Format> formats_of(const Kernel& kernel) {
  if (is_block_scaled(kernel.input)) return {weight_format(kernel.input)};
  return {Format::kNvfp4, Format::kMxfp4};
}

// Those that the kernel can meet on this device, the usual one first.
std::vector<Layout> layouts_of(const Kernel& kernel, const Device& device) {
  if (!device.is_gpu()) return {Layout::kPanel};
  std::vector<Layout> layouts;
  for (const Layout layout : {Layout::kTiled, Layout::kBlackwell}) {
    const bool occurs = layout == Layout::kTiled || device.has_fp4();
    if (occurs && device_refusal(kernel, layout, device) == nullptr) layouts.push_back(layout);
  }
  return layouts;
}

// Few enough for an MoE to go without its sort, and more than the widest tile.
std::array<int64_t, 2> batches_of(const Kernel& kernel) {
  return kernel.tokens == 1 ? std::array<int64_t, 2>{1, 2} : std::array<int64_t, 2>{3, 523};
}

void require_match(const Comparison& result, const Problem& problem) {
  if (result.wrong == 0) return;
  fail(ANYFP4_DEVICE_ERROR, "{} outputs were wrong for {} {} token(s) of {} {} layer{}; {}",
       result.wrong, problem.tokens, name_of(problem.dtype), name_of(problem.first.format),
       problem.is_moe() ? "MoE" : "linear", problem.in_place ? " in place" : "",
       result.worst_element);
}

}  // namespace

LayerSpec Workbench::spec_of(Shape shape, Format format) {
  const auto sized = [&](int64_t rows, int64_t columns) {
    return WeightShape{format, usual_block(format), rows, columns};
  };
  switch (shape) {
    // These two are ragged in every direction, and wrap the deepest pipeline.
    case Shape::kSmallLinear:
      return random_.linear(sized(301, 1696), true);
    case Shape::kSmallMoe:
      return random_.moe(sized(160, 288), 7, ActivationKind::kGptOss, true);
    // CUTLASS searches 32 groups at a time, and a block changes group only if tiles outnumber SMs.
    case Shape::kManyExperts:
      return random_.moe(sized(128, 128), 512, ActivationKind::kRelu2);
    case Shape::kLinearInPlace:
      return exportable(random_, 640, 384, 0, {});
    case Shape::kMoeInPlace:
    case Shape::kMoeInHalves:
      return exportable(random_, 256, 384, 5, ActivationKind::kSwiglu);
    case Shape::kLargeLinear:
      return random_.linear(sized(8192, 4096));
    default:
      return random_.moe(sized(1536, 2048), kLargeExperts, ActivationKind::kSwiglu);
  }
}

Workbench::Subject& Workbench::subject(Shape shape, Format format, Layout layout) {
  Subject& own = subjects_[{shape, format, layout}];
  if (!own.copies.empty()) return own;
  own.spec = spec_of(shape, format);
  own.spec.precision = Precision::kA4;
  if (shape <= Shape::kManyExperts) {
    own.copies.emplace_back(own.spec, *backend_, layout);
  } else if (shape <= Shape::kMoeInHalves) {
    own.exported.emplace(own.spec, *backend_, shape == Shape::kMoeInHalves);
    own.copies.emplace_back(own.exported->spec(), *backend_, Admission::kNever);
  } else {
    own.copies = cold_copies(own.spec, *backend_, layout);
  }
  return own;
}

Workbench::Batch& Workbench::batch(Subject& subject, int64_t tokens, Dtype dtype, Slots slots) {
  const auto [entry, added] = subject.batches.try_emplace({tokens, dtype, slots});
  Inputs& inputs = entry->second.inputs;
  if (!added) return entry->second;
  inputs = random_inputs(random_, subject.spec, tokens, kTopK, dtype,
                         slots == Slots::kAll ? Spread::kUniform : Spread::kZipf);
  if (slots == Slots::kNone) std::fill(inputs.ids.begin(), inputs.ids.end(), -1);
  return entry->second;
}

void Workbench::verify(const Kernel& kernel, Subject& subject, int64_t tokens, Dtype dtype,
                       Slots slots, bool atomic_sum) {
  const Layer& layer = subject.copies.front();
  Problem problem = layer.problem(tokens, kTopK, dtype);
  problem.atomic_sum = atomic_sum;
  const Plan plan = forced_plan(kernel, problem, backend_->device());
  Batch& own = batch(subject, tokens, dtype, slots);
  if (!own.reference) own.reference.emplace(subject.spec, own.inputs, kComparedTokens);
  Trial trial(layer, own.inputs);
  if (subject.exported) subject.exported->lend_to(trial.call());
  layer.run(trial.call(), plan);
  require_match(compare(own.reference->at(plan.arithmetic), trial.output(own.reference->sample())),
                problem);
}

// In MX only the MMA can pass a NaN on, from its block's scale.
void Workbench::verify_not_finite(const Kernel& kernel, Subject& subject) {
  const Layer& layer = subject.copies.front();
  const int64_t tokens = batches_of(kernel).front();
  Inputs inputs = batch(subject, tokens, Dtype::kBf16).inputs;
  for (int64_t token = 0; token < tokens; ++token) {
    inputs.x[token * layer.inputs()] = token % 2 == 0 ? INFINITY : NAN;
  }
  Trial trial(layer, inputs);
  backend_->fill(trial.call().out, 0, tokens * layer.outputs() * bytes_of(inputs.dtype));
  layer.run(trial.call(),
            forced_plan(kernel, layer.problem(tokens, kTopK, inputs.dtype), backend_->device()));
  if (std::ranges::any_of(trial.output(), [](float y) { return std::isfinite(y); })) {
    fail(ANYFP4_DEVICE_ERROR, "an input that isn't finite gave an output that is");
  }
}

void Workbench::verify_packed(const Kernel& kernel, Format format, Layout layout) {
  const Serves serves = traits_of(kernel).serves;
  for (const Dtype dtype : {Dtype::kBf16, Dtype::kFp16}) {
    for (const int64_t tokens : batches_of(kernel)) {
      if (serves != Serves::kLinearOnly) {
        verify(kernel, subject(Shape::kSmallMoe, format, layout), tokens, dtype);
      }
      if (serves != Serves::kMoeOnly) {
        verify(kernel, subject(Shape::kSmallLinear, format, layout), tokens, dtype);
      }
    }
  }
  if (is_block_scaled(kernel.input) && !has_row_scale(kernel.input)) {
    const Shape shape = serves == Serves::kLinearOnly ? Shape::kSmallLinear : Shape::kSmallMoe;
    verify_not_finite(kernel, subject(shape, format, layout));
  }
  if (serves == Serves::kLinearOnly) return;
  for (const Slots slots : {Slots::kMostlyOnFewExperts, Slots::kNone}) {
    Subject& many = subject(Shape::kManyExperts, format, layout);
    verify(kernel, many, batches_of(kernel).back(), Dtype::kBf16, slots);
    if (traits_of(kernel).sums_atomically) {
      verify(kernel, many, batches_of(kernel).back(), Dtype::kBf16, slots, true);
    }
  }
}

void Workbench::verify_in_place(const Kernel& kernel) {
  for (const Shape shape : {Shape::kLinearInPlace, Shape::kMoeInPlace, Shape::kMoeInHalves}) {
    Subject& own = subject(shape, Format::kNvfp4, Layout::kBlackwell);
    for (const int64_t tokens : batches_of(kernel)) {
      const Problem problem = own.copies.front().problem(tokens, kTopK, Dtype::kFp16);
      if (refusal(kernel, problem, backend_->device()) == nullptr) {
        verify(kernel, own, tokens, problem.dtype);
      }
    }
  }
}

Timing Workbench::time(const Kernel& kernel, Subject& subject, int64_t tokens) {
  const Problem problem = subject.copies.front().problem(tokens, kTopK, Dtype::kBf16);
  const Plan plan = forced_plan(kernel, problem, backend_->device());
  Batch& own = batch(subject, tokens, Dtype::kBf16);
  if (!own.benchmark) own.benchmark.emplace(subject.copies, subject.spec, own.inputs);
  require_match(own.benchmark->check(plan), problem);
  return {tokens, plan.load.slots / plan.load.experts, own.benchmark->flops(),
          own.benchmark->time_us(plan, true, kTimingBudgetUs), plan.estimated_us};
}

std::vector<Timing> Workbench::examine(const Kernel& kernel) {
  const std::vector<Format> formats = formats_of(kernel);
  const std::vector<Layout> layouts = layouts_of(kernel, backend_->device());
  const Traits traits = traits_of(kernel);
  const bool untiled = kernel.tokens == 1;
  for (const Format format : formats) {
    for (const Layout layout : layouts) verify_packed(kernel, format, layout);
  }
  verify_in_place(kernel);
  if (traits.last_resort) return {};
  // A twin's times say nothing of the GPU that it stands in for, and would mislead its planner.
  if (backend_->device().is_twin) return {};

  // One tile to an expert is bound by memory, and many by arithmetic.
  const bool moe = traits.serves == Serves::kMoeOnly;
  Subject& large =
      subject(moe ? Shape::kLargeMoe : Shape::kLargeLinear, formats.front(), layouts.front());
  const int64_t few = moe && !untiled ? kernel.tokens / 2 * kLargeExperts / kTopK : kernel.tokens;
  std::vector timings = {time(kernel, large, few)};
  if (kernel.tokens > kMostDecodeTokens) timings.push_back(time(kernel, large, 4096));
  return timings;
}

}  // namespace anyfp4::core
