#include "cells.h"

#include <algorithm>

#include "harness/benchmark.h"

namespace anyfp4::cli {

using namespace core;  // NOLINT(google-build-using-namespace)

std::vector<Case> usual_moe_cases() {
  return {{"qwen3-30b", 768, 2048, 128, 8},
          {"qwen3-next", 512, 2048, 512, 10},
          {"gpt-oss-120b", 2880, 2880, 128, 4},
          {"nemotron3", 2688, 1024, 512, 22, ActivationKind::kRelu2}};
}

void time_case(const Case& own, Format format, const std::vector<Batch>& batches,
               const BenchOptions& options, const Backend& backend, const Rates& rates,
               Report& cells) {
  if (batches.empty()) return;
  const auto dtype = parse<Dtype>("dtype", options.run.dtype);
  const auto spread = parse<Spread>("routing", options.routing);
  Synthetic random;
  const WeightShape shape{format, usual_block(format), own.rows, own.columns};
  LayerSpec spec =
      own.experts > 0 ? random.moe(shape, own.experts, own.activation) : random.linear(shape);
  spec.atomic_sum = options.atomic_sum;
  // The layers allow what any batch does, and each plan what its own does.
  for (const Batch& batch : batches) spec.precision = std::max(spec.precision, batch.precision);
  const std::vector<Layer> copies =
      cold_copies(spec, backend, parse_option<Layout>("layout", options.run.layout));

  for (const Batch& batch : batches) {
    Synthetic batch_random(batch.tokens);
    const Inputs inputs = random_inputs(batch_random, spec, batch.tokens, own.top_k, dtype, spread);
    Problem problem = copies.front().problem(batch.tokens, own.top_k, dtype);
    problem.precision = batch.precision;
    problem.routed_experts = std::ssize(inputs.expert_map);
    const Plan plan = select_plan(problem, copies.front().device(), options.run.kernel);
    Benchmark benchmark(copies, spec, inputs);
    const bool passed = benchmark.check(plan).wrong == 0;
    const double us = benchmark.time_us(plan, true);
    const bool overlaps = backend.device().capability >= 90;
    cells.push_back(
        {{"op", own.experts > 0 ? "moe" : "linear"},
         {"case", own.name},
         {"format", name_of(format)},
         {"precision", name_of(batch.precision)},
         {"tokens", batch.tokens},
         {"kernel", plan.kernel().name},
         {"passed", passed},
         {"us", us},
         {"us_without_dependent_launch", overlaps ? benchmark.time_us(plan, false) : us},
         {"floor_us", benchmark.floor_us(rates, batch.precision)},
         {"tflops", benchmark.flops() / us / 1e6},
         {"packed_over_stored",
          static_cast<double>(copies.front().packed_bytes()) /
              static_cast<double>(std::max<int64_t>(own.experts, 1) * problem.stored_bytes())}});
  }
}

Report describe_cells(const Report& cells, const BenchOptions& options, const Device& device,
                      const Rates& rates) {
  return {{"device", device.name},
          {"dtype", options.run.dtype},
          {"routing", options.routing},
          {"atomic_sum", options.atomic_sum},
          {"gigabytes_per_second", rates.bytes_per_us / 1e3},
          {"mma_tflops", rates.mma_flops_per_us / 1e6},
          {"a16_tflops", rates.flops_per_us / 1e6},
          {"a8_tflops", rates.fp8_flops_per_us / 1e6},
          {"a4_tflops", rates.fp4_flops_per_us / 1e6},
          {"cells", cells}};
}

bool all_passed(const Report& described) {
  const Report& cells = described["cells"];
  const auto passed = [](const Report& cell) { return cell["passed"] == true; };
  return std::all_of(cells.begin(), cells.end(), passed);
}

void print_cells(const Report& described) {
  const auto rate = [&](const char* key) { return described[key].get<double>(); };
  fmt::print("{}: reads {:.0f} GB/s", described["device"].get<std::string>(),
             rate("gigabytes_per_second"));
  if (described["device"] != "CPU") {
    fmt::print(
        ", mma.sync does {:.0f} TFLOP/s, and floors take {:.0f} at a16, {:.0f} at a8 and {:.0f} at "
        "a4",
        rate("mma_tflops"), rate("a16_tflops"), rate("a8_tflops"), rate("a4_tflops"));
  }
  fmt::print("\n\n");
  std::vector<Row> rows = {{"case", "format", "allows", "kernel", "tokens", "us", "no overlap",
                            "floor", "us/floor", "TFLOP/s", "result"}};
  for (const Report& cell : described["cells"]) {
    const auto number = [&](const char* key) {
      return fmt::format("{:.1f}", cell[key].get<double>());
    };
    rows.push_back(
        {cell["case"], cell["format"], cell["precision"], cell["kernel"], cell["tokens"].dump(),
         number("us"), number("us_without_dependent_launch"), number("floor_us"),
         fmt::format("{:.2f}", cell["us"].get<double>() / cell["floor_us"].get<double>()),
         fmt::format("{:.3g}", cell["tflops"].get<double>()),
         cell["passed"] == true ? "ok" : "WRONG"});
  }
  print_table(rows, 4);
}

}  // namespace anyfp4::cli
