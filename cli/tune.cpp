#include "commands.h"
#include "harness/tuner.h"
#include "output.h"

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
  // The report comes first, so that a folder that can't be written doesn't lose it.
  if (options.json) {
    fmt::print("{}\n", dump(describe(profile), 2));
  } else {
    print_report(profile, passed);
  }
  save(profile);
  if (!options.json) fmt::print("Saved {}\n", printable(profile_path(profile.key).string()));
  return passed == profile.kernels.size() ? kSuccess : kFailedCheck;
}

}  // namespace anyfp4::cli
