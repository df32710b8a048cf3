// `anyfp4 tune`. Everything that touches the device happens in child processes.
#pragma once

#include <functional>
#include <span>

#include "plan/profile.h"

namespace anyfp4::core {

struct Candidate {
  std::string name;
  std::function<std::vector<Timing>()> examine;  // throws to be dropped
};

struct Survey {
  ProfileKey key;
  std::vector<Candidate> candidates;  // each kernel that the device can run
  bool is_real_gpu = false;           // and not the CPU or a twin
};

// `device` is as for find_backend().
Survey survey(const std::string& device, double seconds);

// Running out of memory says nothing about a kernel, so that alone ends it with an error.
Profile tune(const Survey& survey, double seconds_each,
             const std::function<void(const std::string& name)>& on_start = {});

}  // namespace anyfp4::core
