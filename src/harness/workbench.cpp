#include "harness/workbench.h"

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

void require_match(const Comparison& result, const Problem& problem) {
  if (result.wrong == 0) return;
  fail(ANYFP4_DEVICE_ERROR, "{} outputs were wrong for {} {} token(s) of {} {} layer; {}",
       result.wrong, problem.tokens, name_of(problem.dtype), name_of(problem.first.format),
       problem.is_moe() ? "MoE" : "linear", result.worst_element);
}

}  // namespace

Workbench::Subject& Workbench::subject(Shape shape, Format format, Layout layout) {
  Subject& own = subjects_[{shape, format, layout}];
  if (!own.copies.empty()) return own;
  const auto sized = [&](int64_t rows, int64_t columns) {
    return WeightShape{format, usual_block(format), rows, columns};
  };
  // The small ones are ragged in every direction, and wrap the deepest pipeline.
  own.spec = shape == Shape::kSmallLinear ? random_.linear(sized(301, 1696), true)
             : shape == Shape::kSmallMoe
                 ? random_.moe(sized(160, 288), 7, ActivationKind::kGptOss, true)
             : shape == Shape::kLargeLinear
                 ? random_.linear(sized(8192, 4096))
                 : random_.moe(sized(1536, 2048), kLargeExperts, ActivationKind::kSwiglu);
  own.spec.precision = Precision::kA4;
  if (shape < Shape::kLargeLinear) {
    own.copies.emplace_back(own.spec, *backend_, layout);
  } else {
    own.copies = cold_copies(own.spec, *backend_, layout);
  }
  return own;
}

Workbench::Batch& Workbench::batch(Subject& subject, int64_t tokens, Dtype dtype) {
  const auto [entry, added] = subject.batches.try_emplace({tokens, dtype});
  if (added) entry->second.inputs = random_inputs(random_, subject.spec, tokens, kTopK, dtype);
  return entry->second;
}

void Workbench::verify(const Kernel& kernel, Subject& subject, int64_t tokens, Dtype dtype) {
  const Layer& layer = subject.copies.front();
  const Problem problem = layer.problem(tokens, kTopK, dtype);
  const Plan plan = forced_plan(kernel, problem, backend_->device());
  Batch& own = batch(subject, tokens, dtype);
  if (!own.reference) own.reference.emplace(subject.spec, own.inputs, kComparedTokens);
  const Trial trial(layer, own.inputs);
  layer.run(trial.call(), plan);
  require_match(compare(own.reference->at(plan.arithmetic), trial.output(own.reference->sample())),
                problem);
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
    for (const Layout layout : layouts) {
      for (const Dtype dtype : {Dtype::kBf16, Dtype::kFp16}) {
        // Few enough for an MoE to go without its sort, and more than the widest tile.
        for (const int64_t tokens : {untiled ? 1 : 3, untiled ? 2 : 523}) {
          if (traits.serves != Serves::kLinearOnly) {
            verify(kernel, subject(Shape::kSmallMoe, format, layout), tokens, dtype);
          }
          if (traits.serves != Serves::kMoeOnly) {
            verify(kernel, subject(Shape::kSmallLinear, format, layout), tokens, dtype);
          }
        }
      }
    }
  }
  if (traits.last_resort) return {};
  // A twin's time says nothing of the GPU that it stands in for, and would be minutes.
  if (needs_admission(kernel) && backend_->device().is_twin) return {};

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
