// Runs jobs in a child process, so that one that crashes or hangs takes nothing with it.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/json.h"

namespace anyfp4::core {

using Job = std::function<Report()>;

struct Outcome {
  anyfp4_status status = ANYFP4_OK;
  std::string failure;
  Report result;
};

// One child takes the jobs in order, since starting CUDA is slow. A fault can spoil its context, so
// after any failure a new child takes the rest. Children are forked: this process must not have
// started CUDA or OpenMP.
std::vector<Outcome> run_isolated(std::span<const Job> jobs, double seconds_each,
                                  const std::function<void(size_t job)>& on_start = {});

}  // namespace anyfp4::core
