#include "checkpoint/checkpoint.h"
#include "commands.h"
#include "harness/timing.h"
#include "harness/trial.h"
#include "output.h"

namespace anyfp4::cli {
namespace {

using namespace core;  // NOLINT(google-build-using-namespace)

// The FP64 reference is slow, so a large layer gets fewer of a batch's tokens compared.
constexpr int64_t kReferenceProducts = 200'000'000;
constexpr int64_t kFewestSampled = 3;

constexpr int kTimedCalls = 8;
constexpr double kTimingBudgetUs = 2000;

Report check_batch(const Layer& layer, const LayerSpec& spec, const Inputs& inputs,
                   const std::string& kernel) {
  const Problem problem = layer.problem(inputs.tokens, inputs.top_k, inputs.dtype);
  const Plan plan = select_plan(problem, layer.device(), kernel);
  const Trial trial(layer, inputs);
  layer.run(trial.call(), plan);
  Reference reference(spec, inputs,
                      std::max(kFewestSampled, kReferenceProducts / problem.products_per_token()));
  const std::vector<float> output = trial.output(reference.sample());
  const Comparison result = compare(reference.at(plan.arithmetic), output);

  const int calls = layer.backend().device().is_gpu() ? kTimedCalls : 1;
  const auto work = [&](void* stream) {
    Call call = trial.call();
    call.queue.stream = stream;
    for (int i = 0; i < calls; ++i) layer.run(call, plan);
  };
  Report report = {
      {"tokens", inputs.tokens},
      {"kernel", plan.kernel().name},
      {"precision", name_of(plan.precision())},
      {"passed", result.wrong == 0},
      {"compared_tokens", reference.sample().size()},
      {"error_over_tolerance", std::min(result.worst, 1e30)},
      {"error_against_16_bits", std::fmin(relative_error(reference.at({}), output), 1e30)},
      {"us", median_us(layer.backend(), work, kTimingBudgetUs) / calls}};
  if (result.wrong > 0) {
    report["failure"] = fmt::format("{} outputs are wrong; {}", result.wrong, result.worst_element);
  }
  return report;
}

void print_results(const Report& report) {
  fmt::print("{} checkpoint on {}, {} activations\n\n", report["dialect"].get<std::string>(),
             report["device"].get<std::string>(), report["dtype"].get<std::string>());
  std::vector<Row> rows = {{"layer", "format", "shape", "kernel", "tokens", "us", "error/tolerance",
                            "against a16", "result"}};
  std::string failures;
  for (const Report& layer : report["layers"]) {
    Row heading = {layer["name"], format_format(layer), format_shape(layer)};
    for (const Report& run : layer["runs"]) {
      Row row = std::exchange(heading, Row(heading.size()));
      row.insert(
          row.end(),
          {run["kernel"], run["tokens"].dump(), fmt::format("{:.1f}", run["us"].get<double>()),
           fmt::format("{:.2g}", run["error_over_tolerance"].get<double>()),
           fmt::format("{:.2g}%", 100 * run["error_against_16_bits"].get<double>()),
           run["passed"] == true ? "ok" : "FAILED"});
      rows.push_back(row);
      if (run["passed"] == true) continue;
      failures += fmt::format("{}, {} token(s): {}\n", printable(layer["name"].get<std::string>()),
                              run["tokens"].dump(), run["failure"].get<std::string>());
    }
  }
  print_table(rows, 4);

  std::vector<std::string> others;
  for (const Report& layer : report["not_fp4"]) {
    others.push_back(printable(fmt::format("{} ({})", layer["name"].get<std::string>(),
                                           layer["format"].get<std::string>())));
  }
  constexpr size_t kMostNamed = 8;
  if (others.size() > kMostNamed) {
    others[kMostNamed - 1] = fmt::format("and {} more", others.size() - kMostNamed + 1);
    others.resize(kMostNamed);
  }
  if (!others.empty()) fmt::print("\nNot FP4, so not run: {}\n", fmt::join(others, ", "));
  fmt::print("\n{}{} of {} FP4 layers match the reference.\n", failures,
             report["layers_passed"].get<size_t>(), report["layers"].size());
}

}  // namespace

int check(const std::string& path, const RunOptions& options) {
  const auto dtype = parse<Dtype>("dtype", options.dtype);
  const auto precision = parse_option<Precision>("precision", options.precision);
  const auto layout = parse_option<Layout>("layout", options.layout);
  const auto batches = options.tokens.empty() ? std::vector<int64_t>{1, 16, 200} : options.tokens;
  const Backend& backend = find_backend(options.device);
  const Checkpoint checkpoint(path);

  Report layers = Report::array();
  Report others = Report::array();
  size_t passed = 0;
  Synthetic random;
  {
    Progress progress(checkpoint.layers().size());
    for (const LayerInfo& info : checkpoint.layers()) {
      progress.start(info.name);
      Report& entry = (info.is_fp4() ? layers : others).emplace_back(describe(info));
      if (!info.is_fp4()) continue;
      LayerSpec spec =
          info.is_moe() ? checkpoint.moe(info.name) : checkpoint.linear({&info.name, 1});
      spec.precision = precision.value_or(spec.precision);
      const Layer layer = checkpoint.load([&] { return Layer(spec, backend, layout); });
      bool all_passed = true;
      for (const int64_t tokens : batches) {
        const Inputs inputs = random_inputs(random, spec, tokens, info.top_k, dtype);
        entry["runs"].push_back(check_batch(layer, spec, inputs, options.kernel));
        all_passed = all_passed && entry["runs"].back()["passed"] == true;
      }
      passed += all_passed ? 1 : 0;
    }
  }

  const Report report = {{"passed", passed == layers.size()},
                         {"dialect", checkpoint.dialect()},
                         {"device", backend.device().name},
                         {"dtype", name_of(dtype)},
                         {"layers_passed", passed},
                         {"layers", layers},
                         {"not_fp4", others}};
  if (options.json) {
    fmt::print("{}\n", dump(report, 2));
  } else {
    print_results(report);
  }
  return passed == layers.size() ? kSuccess : kFailedCheck;
}

}  // namespace anyfp4::cli
