#include "model/plan.h"

#include <fmt/ranges.h>

#include <set>

#include "commands.h"
#include "layer/backend.h"
#include "output.h"

namespace anyfp4::cli {
namespace {

using core::Report;

void print_reasons(const Report& layer) {
  for (const Report& plan : layer["plans"]) {
    fmt::print("\n{}, {} token(s): {}\n", printable(layer["name"].get<std::string>()),
               plan["tokens"].get<int64_t>(), plan["kernel"].get<std::string>());
    for (const auto& [kernel, reason] : plan["rejected"].items()) {
      fmt::print("  not {}: {}\n", kernel, reason.get<std::string>());
    }
  }
}

void print_memory(const Report& report) {
  const Report& memory = report["memory"];
  const int64_t total = memory["total_bytes"];
  const int64_t available = memory["device_bytes"];
  const bool alone = report["tensor_parallel"] == 1 && report["expert_parallel"] == 1;
  const char* bound = memory["counts_all"] ? "" : "at least ";
  fmt::print("\nFP4 weights: {}{}. Workspace, shared by all layers: {}.\n",
             format_bytes(report["packed_bytes"]), alone ? "" : " on the largest rank",
             format_bytes(report["workspace_bytes"]));
  fmt::print("Other weights: {}{}. In all: {}{}.\n", bound, format_bytes(memory["other_bytes"]),
             bound, format_bytes(total));
  const std::string room = fmt::format("the {} of {} {}", format_bytes(available),
                                       alone ? "one" : "each", report["device"].get<std::string>());
  if (memory["verdict"] == "too large") {
    fmt::print("It does not fit in {}: it needs {}{:.1f} times as much.\n", room, bound,
               static_cast<double>(total) / static_cast<double>(available));
  } else if (memory["verdict"] == "unknown") {
    fmt::print("Whether it fits is not known{}.\n",
               available == 0 ? ", since this GPU's memory isn't" : " without its tensors' sizes");
  } else {
    fmt::print("It {} in {}, which leaves {} for the KV cache and activations.\n",
               memory["verdict"] == "fits" ? "fits" : "barely fits", room,
               format_bytes(available - total));
  }
}

void print_speed(const Report& report, const std::vector<int64_t>& tokens) {
  const Report& memory = report["memory"];
  if (const Report& most = memory["most_tokens_per_second"]; most.is_number()) {
    fmt::print("A token reads {} of weights, so one sequence decodes at most {:.0f} tokens/s.\n",
               format_bytes(memory["read_per_token"]), most.get<double>());
  }
  std::vector<std::string> times;
  for (size_t i = 0; i < tokens.size(); ++i) {
    double us = 0;
    for (const Report& layer : report["layers"]) {
      us += layer["count"].get<double>() * layer["plans"][i]["estimated_us"].get<double>();
    }
    times.push_back(fmt::format("{:.2f} ms for {} token(s)", us / 1000, tokens[i]));
  }
  fmt::print("The FP4 layers are estimated, not measured, to take {}.\n", fmt::join(times, ", "));
}

void print_plan(const Report& report, const std::vector<int64_t>& tokens) {
  const std::string device = report["device"];
  fmt::print("{} checkpoint, read from its {}, on {}\n\n", report["dialect"].get<std::string>(),
             report["source"].get<std::string>(),
             report["capability"] == 0
                 ? device
                 : fmt::format("{} (sm_{}, image {})", device, report["capability"].get<int>(),
                               report["image"].get<std::string>()));

  std::vector<Row> rows = {{"layer", "format", "allows", "shape"}};
  for (const int64_t count : tokens) {
    rows[0].push_back(fmt::format("{} token{}", count, count == 1 ? "" : "s"));
  }
  const size_t first_number = rows[0].size();
  rows[0].insert(rows[0].end(), {"count", "each"});
  std::set<std::string> notes;
  for (const Report& layer : report["layers"]) {
    Row row = {layer["name"], format_format(layer), layer["precision"], format_shape(layer)};
    for (const Report& plan : layer["plans"]) {
      const std::string now = plan["kernel"];
      const std::string tuned = plan["kernel_after_tune"];
      row.push_back(now == tuned ? now : fmt::format("{} -> {}", now, tuned));
      if (now != tuned) {
        notes.insert(
            "the kernel after an arrow needs `anyfp4 tune`, which the first layer runs itself");
      }
      for (const std::string note : plan["notes"]) notes.insert(note);
    }
    row.insert(row.end(), {layer["count"].dump(), format_bytes(layer["packed_bytes"])});
    rows.push_back(row);
  }
  print_table(rows, first_number);

  if (!report["not_fp4"].empty()) {
    rows = {{"left to the engine", "stored as", "count"}};
    for (const Report& layer : report["not_fp4"]) {
      rows.push_back({layer["name"], layer["format"], layer["count"].dump()});
    }
    fmt::print("\n");
    print_table(rows, 2);
  }
  print_memory(report);
  if (report["capability"] != 0) print_speed(report, tokens);
  for (const std::string& note : notes) fmt::print("Note: {}.\n", note);
}

}  // namespace

int plan(const PlanOptions& options) {
  core::ModelPlanOptions model{
      .precision = parse_option<core::Precision>("precision", options.precision),
      .tensor_parallel = options.tensor_parallel,
      .expert_parallel = options.expert_parallel};
  if (!options.tokens.empty()) model.tokens = options.tokens;
  const core::Device device = options.gpu.empty() ? *core::find_backend("").tuned_device()
                                                  : core::describe_device(options.gpu);
  const Report report = core::plan_model(options.path, device, model);
  if (options.json) {
    fmt::print("{}\n", core::dump(report, 2));
    return kSuccess;
  }
  print_plan(report, model.tokens);
  if (options.why) {
    for (const Report& layer : report["layers"]) print_reasons(layer);
  }
  return kSuccess;
}

}  // namespace anyfp4::cli
