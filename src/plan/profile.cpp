#include "plan/profile.h"

#include <cmath>
#include <fstream>
#include <regex>

#include "base/environment.h"
#include "base/error.h"
#include "base/output_file.h"
#include "base/paths.h"
#include "base/warn.h"
#include "plan/family.h"

namespace anyfp4::core {
namespace {

namespace fs = std::filesystem;

constexpr int kVersion = 1;
constexpr uintmax_t kMostBytes = 1 << 20;  // a real one has about 20 KB
constexpr int kMostDepth = 8;

std::string file_name_of(const std::string& text) {
  static const std::regex others("[^A-Za-z0-9.]+");
  return std::regex_replace(text, others, "-");
}

// What the files of one GPU start with, whatever their driver and build.
std::string prefix_of(const ProfileKey& key) {
  return fmt::format("{}_{}_", file_name_of(key.gpu), key.sm_count);
}

std::string prefix_with_driver(const ProfileKey& key) {
  return fmt::format("{}{}_", prefix_of(key), file_name_of(key.driver));
}

// Text from a profile ends up on terminals.
std::string plain(std::string text) {
  std::replace_if(
      text.begin(), text.end(), [](char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

double read_positive(const Report& json, const char* name) {
  const double value = json.at(name);
  require(value > 0 && value < 1e18, "{} is {}", name, value);
  return value;
}

// Empty if there is none.
fs::path newest_profile(const fs::path& folder, const std::string& prefix) {
  std::error_code no_folder;
  fs::path newest;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, no_folder)) {
    const fs::path& file = entry.path();
    if (!file.filename().string().starts_with(prefix) || file.extension() != ".json") continue;
    if (newest.empty() || fs::last_write_time(file) > fs::last_write_time(newest)) newest = file;
  }
  return newest;
}

// Another build's code is not what was checked, so its admissions don't carry over.
Device with_earlier_profile(const Device& device, const Profile& profile) {
  Device result = with_profile(device, profile);
  for (const Kernel& kernel : all_kernels()) {
    if (needs_admission(kernel)) result.tuning[kernel].verdict = device.tuning[kernel].verdict;
  }
  return result;
}

}  // namespace

ProfileKey key_of(const Device& device) {
  return {device.name, device.capability, device.sm_count, device.driver, build_id()};
}

fs::path profile_path(const ProfileKey& key) {
  const std::string name = prefix_with_driver(key) + file_name_of(key.build) + ".json";
  for (const auto& [variable, below] : {std::pair{"ANYFP4_CACHE_DIR", ""},
                                        {"XDG_CACHE_HOME", "anyfp4"},
                                        {"HOME", ".cache/anyfp4"}}) {
    if (const fs::path folder = environment(variable); !folder.empty())
      return path_in(path_in(folder, below), name);
  }
  return {};
}

Report describe(const KernelRecord& record) {
  if (record.verdict != Verdict::kPassed) return {{"passed", false}, {"reason", record.reason}};
  Report timings = Report::array();
  for (const Timing& timing : record.timings) {
    timings.push_back({{"tokens", timing.tokens},
                       {"tokens_per_expert", timing.tokens_per_expert},
                       {"flops", timing.flops},
                       {"us", timing.us},
                       {"estimated_us", timing.estimated_us}});
  }
  return {{"passed", true}, {"timings", timings}};
}

Report describe(const Profile& profile) {
  Report kernels = Report::object();
  for (const auto& [name, record] : profile.kernels) kernels[name] = describe(record);
  const ProfileKey& key = profile.key;
  return {{"version", kVersion},      {"gpu", key.gpu},       {"capability", key.capability},
          {"sm_count", key.sm_count}, {"driver", key.driver}, {"build", key.build},
          {"kernels", kernels}};
}

KernelRecord read_record(const Report& json) {
  if (!json.at("passed").get<bool>()) return {Verdict::kDropped, plain(json.at("reason"))};
  KernelRecord record{Verdict::kPassed};
  for (const Report& timing : json.at("timings").get_ref<const Report::array_t&>()) {
    record.timings.push_back({std::llround(read_positive(timing, "tokens")),
                              read_positive(timing, "tokens_per_expert"),
                              read_positive(timing, "flops"), read_positive(timing, "us"),
                              read_positive(timing, "estimated_us")});
  }
  return record;
}

Profile read_profile(const Report& json) {
  require(json.at("version") == kVersion, "its version is {}, and this release reads {}",
          dump(json.at("version")), kVersion);
  const auto integer = [&](const char* name) {
    const Report& value = json.at(name);
    require(value.is_number_integer() && value >= 0 && value <= 1 << 20, "{} is {}", name,
            dump(value));
    return value.get<int>();
  };
  Profile profile{{json.at("gpu"), integer("capability"), integer("sm_count"), json.at("driver"),
                   json.at("build")}};
  for (const auto& [name, record] : json.at("kernels").get_ref<const Report::object_t&>()) {
    profile.kernels.emplace_back(name, read_record(record));
  }
  return profile;
}

Profile read_profile_file(const fs::path& path) {
  require(fs::file_size(path) <= kMostBytes, "it is too large");
  std::ifstream file(path);
  require(file.is_open(), "it can't be opened");
  return read_profile(Report::parse(file, [](int depth, auto /*event*/, auto& /*value*/) {
    require(depth <= kMostDepth, "it is nested too deeply");
    return true;
  }));
}

void save(const Profile& profile) {
  const fs::path path = profile_path(profile.key);
  require(!path.empty(), "there is nowhere to save a profile: set ANYFP4_CACHE_DIR");
  fs::create_directories(path.parent_path());
  const Pending pending(path);
  write_file(pending.partial(), dump(describe(profile), 1) + "\n");
  pending.publish();
}

Device with_profile(Device device, const Profile& profile) {
  for (const auto& [name, record] : profile.kernels) {
    for (const Kernel& kernel : all_kernels()) {
      if (kernel.name == name) device.tuning[kernel] = record;
    }
  }
  return device;
}

Device with_saved_profile(const Device& device) {
  const ProfileKey key = key_of(device);
  fs::path path = profile_path(key);
  const fs::path folder = path.parent_path();
  try {
    std::error_code unreachable;
    const bool is_own = fs::exists(path, unreachable);
    if (!is_own) path = newest_profile(folder, prefix_with_driver(key));
    if (!path.empty()) {
      Profile profile = read_profile_file(path);
      if (!is_own) profile.key.build = key.build;
      require(profile.key == key, "it was made for another GPU, driver or build");
      return is_own ? with_profile(device, profile) : with_earlier_profile(device, profile);
    }
    if (!newest_profile(folder, prefix_of(key)).empty()) {
      warn_once(fmt::format(
          "ignoring the profile of {} in {}: it was made with another driver. Run `anyfp4 tune` "
          "again",
          key.gpu, folder.string()));
    }
  } catch (const std::exception& error) {
    warn_once(fmt::format("ignoring the profile {}: {}. Run `anyfp4 tune` again", path.string(),
                          plain(error.what())));
  }
  return device;
}

}  // namespace anyfp4::core
