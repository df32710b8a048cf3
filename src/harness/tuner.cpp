#include "harness/tuner.h"

#include "harness/isolation.h"
#include "harness/workbench.h"

namespace anyfp4::core {

Survey survey(const std::string& device, double seconds) {
  const Job look = [&] {
    const Device& own = find_backend(device).device();
    Report kernels = Report::array();
    for (const Kernel& kernel : all_kernels()) {
      if (device_refusal(kernel, own) == nullptr) kernels.push_back(kernel.index);
    }
    return Report{{"profile", describe(Profile{key_of(own)})},
                  {"kernels", kernels},
                  {"real", own.is_gpu() && !own.is_twin}};
  };
  const Outcome outcome = run_isolated({&look, 1}, seconds).front();
  if (outcome.status != ANYFP4_OK) {
    fail(outcome.status, "looking at the device failed: {}", outcome.failure);
  }

  Survey result{read_profile(outcome.result["profile"]).key};
  result.is_real_gpu = outcome.result["real"];
  const auto workbench = std::make_shared<std::optional<Workbench>>();  // each child makes its own
  for (const size_t index : outcome.result["kernels"]) {
    result.candidates.push_back({all_kernels().at(index).name, [=] {
                                   if (!*workbench) workbench->emplace(find_backend(device));
                                   return (*workbench)->examine(all_kernels().at(index));
                                 }});
  }
  return result;
}

Profile tune(const Survey& survey, double seconds_each,
             const std::function<void(const std::string& name)>& on_start) {
  std::vector<Job> jobs;
  for (const Candidate& candidate : survey.candidates) {
    jobs.emplace_back([&] {
      return describe(KernelRecord{Verdict::kPassed, "", candidate.examine()});
    });
  }
  const std::vector<Outcome> outcomes = run_isolated(jobs, seconds_each, [&](size_t job) {
    if (on_start) on_start(survey.candidates[job].name);
  });

  Profile profile{survey.key};
  for (size_t i = 0; i < outcomes.size(); ++i) {
    const Outcome& outcome = outcomes[i];
    if (outcome.status == ANYFP4_OUT_OF_MEMORY) {
      fail(outcome.status, "tuning needs about 3 GB free, and nothing was saved: {}",
           outcome.failure);
    }
    profile.kernels.emplace_back(survey.candidates[i].name,
                                 outcome.status == ANYFP4_OK
                                     ? read_record(outcome.result)
                                     : KernelRecord{Verdict::kDropped, outcome.failure});
  }
  return profile;
}

}  // namespace anyfp4::core
