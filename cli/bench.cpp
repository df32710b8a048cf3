#include <algorithm>
#include <regex>

#include "cells.h"
#include "harness/trial.h"

namespace anyfp4::cli {
namespace {

using namespace core;  // NOLINT(google-build-using-namespace)

Case parse_linear(const std::string& text) {
  std::smatch match;
  require(std::regex_match(text, match, std::regex(R"((\d{1,9})x(\d{1,9}))")),
          "--linear takes NxK, such as 4096x4096, not '{}'", text);
  return {text, std::stoll(match[1]), std::stoll(match[2])};
}

Case parse_moe(const std::string& text) {
  std::smatch match;
  const std::regex pattern(R"((\d{1,9}),(\d{1,9}),([1-9]\d{0,5}),(\d{1,6})(?:,(\w+))?)");
  require(std::regex_match(text, match, pattern),
          "--moe takes H,I,experts,top-k[,activation], such as 2048,768,128,8, not '{}'", text);
  return {text,
          std::stoll(match[2]),
          std::stoll(match[1]),
          std::stoll(match[3]),
          std::stoll(match[4]),
          parse_option<ActivationKind>("activation", match[5]).value_or(ActivationKind::kSwiglu)};
}

std::vector<Case> cases_of(const BenchOptions& options) {
  if (!options.preset.empty()) {
    std::vector<Case> cases = {parse_linear("4096x4096"), parse_linear("6144x4096"),
                               parse_linear("24576x4096"), parse_linear("4096x12288"),
                               parse_linear("57344x8192")};
    for (const Case& own : usual_moe_cases()) cases.push_back(own);
    return cases;
  }
  std::vector<Case> cases;
  cases.reserve(options.linear.size() + options.moe.size());
  for (const std::string& text : options.linear) cases.push_back(parse_linear(text));
  for (const std::string& text : options.moe) cases.push_back(parse_moe(text));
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
        time_case(own, format, batches_of(options, own), options, backend, rates, cells);
      }
    }
  }
  require(!cells.empty(), "no cell of the preset has those tokens and that precision");
  const Report described = describe_cells(cells, options, backend.device(), rates);
  if (options.run.json) {
    fmt::print("{}\n", dump(described, 2));
  } else {
    print_cells(described);
  }
  return all_passed(described) ? kSuccess : kFailedCheck;
}

}  // namespace anyfp4::cli
