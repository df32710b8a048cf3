// Timing synthetic layers, for `bench` and `tune`. A *cell* is one layer in one format at one
// batch.
#pragma once

#include "commands.h"
#include "harness/timing.h"
#include "output.h"

namespace anyfp4::cli {

struct Case {
  std::string name;
  int64_t rows = 0;  // N, or an expert's I
  int64_t columns = 0;
  int64_t experts = 0;
  int64_t top_k = 1;
  core::ActivationKind activation = core::ActivationKind::kSwiglu;
};

struct Batch {
  core::Precision precision;
  int64_t tokens;
};

// Those of Qwen3-30B-A3B, Qwen3-Next, gpt-oss-120b and Nemotron-3-Super.
std::vector<Case> usual_moe_cases();

// Checks and times each batch, and appends its cell.
void time_case(const Case& own, core::Format format, const std::vector<Batch>& batches,
               const BenchOptions& options, const core::Backend& backend, const core::Rates& rates,
               core::Report& cells);

// What the floors come from, and the cells.
core::Report describe_cells(const core::Report& cells, const BenchOptions& options,
                            const core::Device& device, const core::Rates& rates);
void print_cells(const core::Report& described);
bool all_passed(const core::Report& described);

}  // namespace anyfp4::cli
