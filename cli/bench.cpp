#include <algorithm>
#include <regex>

#include "commands.h"
#include "harness/benchmark.h"
#include "output.h"

namespace anyfp4::cli {
namespace {

using namespace core;  // NOLINT(google-build-using-namespace)

struct Case {
  std::string name;
  int64_t rows = 0;  // N, or an expert's I
  int64_t columns = 0;
  int64_t experts = 0;
  int64_t top_k = 1;
  ActivationKind activation = ActivationKind::kSwiglu;
};

struct Batch {
  Precision precision;
  int64_t tokens;
};

Case parse_linear(const std::string& text) {
  std::smatch match;
  require(std::regex_match(text, match, std::regex(R"((\d{1,9})x(\d{1,9}))")),
          "--linear takes NxK, such as 4096x4096, not '{}'", text);
  return {text, std::stoll(match[1]), std::stoll(match[2])};
}

Case parse_moe(const std::string& text, const std::string& name) {
  std::smatch match;
  const std::regex pattern(R"((\d{1,9}),(\d{1,9}),([1-9]\d{0,5}),(\d{1,6})(?:,(\w+))?)");
  require(std::regex_match(text, match, pattern),
          "--moe takes H,I,experts,top-k[,activation], such as 2048,768,128,8, not '{}'", text);
  return {name,
          std::stoll(match[2]),
          std::stoll(match[1]),
          std::stoll(match[3]),
          std::stoll(match[4]),
          parse_option<ActivationKind>("activation", match[5]).value_or(ActivationKind::kSwiglu)};
}

std::vector<Case> cases_of(const BenchOptions& options) {
  if (!options.preset.empty()) {
    return {parse_linear("4096x4096"),
            parse_linear("6144x4096"),
            parse_linear("24576x4096"),
            parse_linear("4096x12288"),
            parse_linear("57344x8192"),
            parse_moe("2048,768,128,8", "qwen3-30b"),
            parse_moe("2048,512,512,10", "qwen3-next"),
            parse_moe("2880,2880,128,4", "gpt-oss-120b"),
            parse_moe("1024,2688,512,22,relu2", "nemotron3")};
  }
  std::vector<Case> cases;
  cases.reserve(options.linear.size() + options.moe.size());
  for (const std::string& text : options.linear) cases.push_back(parse_linear(text));
  for (const std::string& text : options.moe) cases.push_back(parse_moe(text, text));
  if (cases.empty()) cases.push_back(parse_linear("4096x4096"));
  return cases;
}

// With a preset, --tokens and --precision choose among its cells.
std::vector<Batch> batches_of(const BenchOptions& options, const Case& own) {
  const auto precision = parse_option<Precision>("precision", options.run.precision);
  const std::vector<int64_t>& wanted = options.run.tokens;
  std::vector<Batch> batches;
  if (options.preset.empty()) {
    for (const int64_t tokens : wanted.empty() ? std::vector<int64_t>{1, 16, 256} : wanted) {
      batches.push_back({precision.value_or(Precision::kA16), tokens});
    }
    return batches;
  }
  for (const Precision allowed : {Precision::kA16, Precision::kA8}) {
    for (const int64_t tokens : own.experts > 0
                                    ? std::vector<int64_t>{1, 16, 128, 1024, 8192}
                                    : std::vector<int64_t>{1, 16, 64, 256, 1024, 8192}) {
      if ((allowed == Precision::kA16 || tokens > 16) && precision.value_or(allowed) == allowed &&
          (wanted.empty() || std::count(wanted.begin(), wanted.end(), tokens) > 0)) {
        batches.push_back({allowed, tokens});
      }
    }
  }
  return batches;
}

void time_case(const Case& own, Format format, const BenchOptions& options, const Backend& backend,
               const Rates& rates, Report& cells) {
  const std::vector<Batch> batches = batches_of(options, own);
  if (batches.empty()) return;
  const auto dtype = parse<Dtype>("dtype", options.run.dtype);
  const auto spread = parse<Spread>("routing", options.routing);
  Synthetic random;
  const WeightShape shape{format, usual_block(format), own.rows, own.columns};
  LayerSpec spec =
      own.experts > 0 ? random.moe(shape, own.experts, own.activation) : random.linear(shape);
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

void print_cells(const Report& cells, const Device& device, const Rates& rates) {
  fmt::print("{}: reads {:.0f} GB/s", device.name, rates.bytes_per_us / 1e3);
  if (device.is_gpu()) fmt::print(", mma.sync does {:.0f} TFLOP/s", rates.mma_flops_per_us / 1e6);
  if (rates.flops_per_us > rates.mma_flops_per_us) {
    fmt::print(", wgmma {:.0f} in BF16 and {:.0f} in FP8", rates.flops_per_us / 1e6,
               rates.fp8_flops_per_us / 1e6);
  }
  fmt::print("\n\n");
  std::vector<Row> rows = {{"case", "format", "allows", "kernel", "tokens", "us", "no overlap",
                            "floor", "us/floor", "TFLOP/s", "result"}};
  for (const Report& cell : cells) {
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

}  // namespace

int bench(const BenchOptions& options) {
  const std::vector<Case> cases = cases_of(options);
  std::vector<Format> formats = {Format::kNvfp4, Format::kMxfp4};
  if (!options.formats.empty()) formats.clear();
  for (const std::string& name : options.formats) formats.push_back(parse<Format>("format", name));
  const Backend& backend = find_backend(options.run.device);
  const Rates rates = measure_rates(backend);

  Report cells = Report::array();
  {
    Progress progress(cases.size() * formats.size());
    for (const Case& own : cases) {
      for (const Format format : formats) {
        progress.start(fmt::format("{} {}", own.name, name_of(format)));
        time_case(own, format, options, backend, rates, cells);
      }
    }
  }
  require(!cells.empty(), "no cell of the preset has those tokens and that precision");
  if (options.run.json) {
    fmt::print("{}\n", dump({{"device", backend.device().name},
                             {"dtype", options.run.dtype},
                             {"routing", options.routing},
                             {"gigabytes_per_second", rates.bytes_per_us / 1e3},
                             {"mma_tflops", rates.mma_flops_per_us / 1e6},
                             {"a16_tflops", rates.flops_per_us / 1e6},
                             {"a8_tflops", rates.fp8_flops_per_us / 1e6},
                             {"cells", cells}},
                            2));
  } else {
    print_cells(cells, backend.device(), rates);
  }
  const auto passed = [](const Report& cell) { return cell["passed"] == true; };
  return std::all_of(cells.begin(), cells.end(), passed) ? kSuccess : kFailedCheck;
}

}  // namespace anyfp4::cli
