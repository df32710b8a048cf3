#include "plan/support.h"

#include "plan/planner.h"

namespace anyfp4::core {
namespace {

Evidence evidence_for(const Kernel& kernel, const Device& device) {
  const Proof proof = kernel.family->proof();
  if (proof == Proof::kCompiled) return Evidence::kCompiled;
  const bool ran_there = !device.is_gpu() || device.capability == 90;
  return proof == Proof::kRan && ran_there ? Evidence::kHardware : Evidence::kTwin;
}

SupportCell cell_of(Problem problem, const Device& device) {
  problem.layout = default_layout(problem, device);
  const Kernel& kernel = select_plan(problem, device).kernel();
  const std::string name = kernel.name;
  const size_t tile = name.rfind('_');
  return {std::isdigit(name[tile + 1]) != 0 ? name.substr(0, tile) : name, kernel.precision(),
          evidence_for(kernel, device)};
}

void add_rows(const std::string& name, const Device& device, std::vector<SupportRow>& rows) {
  // Large enough that the fewest bits win wherever there is a kernel for them.
  constexpr int64_t kWidth = 4096;
  constexpr int64_t kPrefillTokens = 16384;
  for (const Precision allowed : {Precision::kA16, Precision::kA8, Precision::kA4}) {
    for (const Format format : {Format::kNvfp4, Format::kMxfp4}) {
      const WeightShape shape{format, usual_block(format), kWidth, kWidth};
      SupportRow& row = rows.emplace_back(SupportRow{name, format, allowed});
      for (size_t i = 0; i < row.cells.size(); ++i) {
        const bool moe = i >= 2;
        row.cells[i] = cell_of({.first = shape,
                                .down = moe ? shape : WeightShape{},
                                .experts = moe ? 64 : 0,
                                .precision = allowed,
                                .tokens = i % 2 == 0 ? 1 : kPrefillTokens,
                                .top_k = moe ? 8 : 1},
                               device);
      }
    }
  }
}

}  // namespace

std::vector<SupportRow> support_matrix() {
  std::vector<SupportRow> rows;
  const auto add_gpu = [&](const std::string& name, int capability) {
    add_rows(name, after_tune(describe_gpu(capability, ANYFP4_ALL_IMAGES)), rows);
  };
  const std::vector<int> capabilities = known_capabilities();
  for (const int capability : capabilities) add_gpu(fmt::format("sm_{}", capability), capability);
  add_gpu("later", round_up(capabilities.back() + 1, 10));
  add_rows("cpu", describe_device("cpu"), rows);
  return rows;
}

}  // namespace anyfp4::core
