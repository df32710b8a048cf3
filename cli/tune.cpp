#include "cells.h"
#include "harness/isolation.h"
#include "harness/tuner.h"

namespace anyfp4::cli {
namespace {

using namespace core;  // NOLINT(google-build-using-namespace)

void print_report(const Profile& profile, size_t passed) {
  const ProfileKey& key = profile.key;
  fmt::print("anyfp4 {}\n{}", key.build, printable(key.gpu));
  if (key.capability != 0) {
    fmt::print(" (sm_{}, {} SMs), driver {}, image {}", key.capability, key.sm_count,
               printable(key.driver), image_for(key.capability, ANYFP4_BUILT_IMAGES));
  }
  fmt::print("\n\n");

  std::vector<Row> rows = {{"kernel", "result"}};
  for (int size = 0; size < 2; ++size) {
    rows[0].insert(rows[0].end(), {"tokens", "us", "TFLOP/s", "us/estimate"});
  }
  std::string reasons;
  for (const auto& [name, record] : profile.kernels) {
    const bool ok = record.verdict == Verdict::kPassed;
    Row& row = rows.emplace_back(Row{name, ok ? "ok" : "DROPPED"});
    if (!ok) reasons += fmt::format("{}: {}\n", name, printable(record.reason));
    for (const Timing& timing : record.timings) {
      row.insert(row.end(), {std::to_string(timing.tokens), fmt::format("{:.1f}", timing.us),
                             fmt::format("{:.1f}", timing.flops / timing.us / 1e6),
                             fmt::format("{:.2f}", timing.us / timing.estimated_us)});
    }
  }
  print_table(rows, 2);
  fmt::print("\n{}{} of {} kernels match the reference.\n", reasons, passed,
             profile.kernels.size());
}

// In the format that its model comes in, at 16 bits and at the fewest that a native kernel for that
// takes. A CPU would need minutes for the longer batches.
Report time_layer(const Case& own, const std::string& device) {
  const Backend& backend = find_backend(device);
  const bool mxfp4 = own.name.starts_with("gpt-oss");
  std::vector<Batch> batches = {{Precision::kA16, 1}, {Precision::kA16, 16}};
  if (backend.device().is_gpu()) {
    for (const Precision allowed : {Precision::kA16, mxfp4 ? Precision::kA8 : Precision::kA4}) {
      for (const int64_t tokens : {128, 1024, 8192}) batches.push_back({allowed, tokens});
    }
  }
  static const Rates rates = measure_rates(backend);
  Report cells = Report::array();
  time_case(own, mxfp4 ? Format::kMxfp4 : Format::kNvfp4, batches, {}, backend, rates, cells);
  return describe_cells(cells, {}, backend.device(), rates);
}

// The child reads the profile, so these are the kernels that layers will get. One that can't be
// timed is listed with the reason, and only a lack of memory is nobody's fault.
Report time_layers(const TuneOptions& options) {
  constexpr int kLimitsToALayer = 8;  // its batches
  const std::vector<Case> cases = usual_moe_cases();
  std::vector<Job> jobs;
  jobs.reserve(cases.size());
  for (const Case& own : cases) jobs.emplace_back([&] { return time_layer(own, options.device); });
  Progress progress(cases.size());
  const std::vector<Outcome> outcomes =
      run_isolated(jobs, kLimitsToALayer * options.seconds,
                   [&](size_t job) { progress.start(cases[job].name); });

  bool passed = true;
  Report layers = {{"cells", Report::array()}, {"untimed", Report::object()}};
  for (size_t i = 0; i < cases.size(); ++i) {
    if (outcomes[i].status != ANYFP4_OK) {
      layers["untimed"][cases[i].name] = outcomes[i].failure;
      passed = passed && outcomes[i].status == ANYFP4_OUT_OF_MEMORY;
      continue;
    }
    Report cells = layers["cells"];
    for (const Report& cell : outcomes[i].result["cells"]) cells.push_back(cell);
    layers.update(outcomes[i].result);
    layers["cells"] = cells;
  }
  layers["passed"] = passed && all_passed(layers);
  return layers;
}

void print_layers(const Report& layers) {
  fmt::print("\n");
  if (!layers["cells"].empty()) print_cells(layers);
  for (const auto& [name, reason] : layers["untimed"].items()) {
    fmt::print("{} wasn't timed: {}\n", name, printable(reason.get<std::string>()));
  }
}

}  // namespace

int tune(const TuneOptions& options) {
  const Survey found = survey(options.device, options.seconds);
  Profile profile;
  {
    Progress progress(found.candidates.size());
    profile =
        core::tune(found, options.seconds, [&](const std::string& name) { progress.start(name); });
  }
  const size_t passed =
      std::count_if(profile.kernels.begin(), profile.kernels.end(),
                    [](const auto& kernel) { return kernel.second.verdict == Verdict::kPassed; });
  Report report = describe(profile);
  if (!options.json) print_report(profile, passed);
  try {
    save(profile);
  } catch (const Error&) {
    if (options.json) fmt::print("{}\n", dump(report, 2));  // So the report isn't lost too.
    throw;
  }
  if (!options.json) fmt::print("Saved {}\n", printable(profile_path(profile.key).string()));
  bool right = passed == profile.kernels.size();

  if (options.layers.value_or(found.is_real_gpu)) {
    const Report& layers = report["layers"] = time_layers(options);
    if (!options.json) print_layers(layers);
    right = right && layers["passed"] == true;
  }
  if (options.json) fmt::print("{}\n", dump(report, 2));
  return right ? kSuccess : kFailedCheck;
}

}  // namespace anyfp4::cli
