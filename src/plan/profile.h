// Tuning profiles on disk. docs/tuning.md has the format.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/json.h"
#include "plan/device.h"

namespace anyfp4::core {

// What a profile was made with.
struct ProfileKey {
  std::string gpu;
  int capability = 0;
  int sm_count = 0;
  std::string driver;
  std::string build;

  bool operator==(const ProfileKey&) const = default;
};

struct Profile {
  ProfileKey key;
  std::vector<std::pair<std::string, KernelRecord>> kernels;
};

// The version, and a hash of the sources, the compiler and the GPU images.
const char* build_id();

ProfileKey key_of(const Device& device);

// Empty if the environment names no folder.
std::filesystem::path profile_path(const ProfileKey& key);

// The readers throw, with the cause, on anything that the writers couldn't have written.
Report describe(const KernelRecord& record);
Report describe(const Profile& profile);
KernelRecord read_record(const Report& json);
Profile read_profile(const Report& json);
Profile read_profile_file(const std::filesystem::path& path);

// Replaces the file at profile_path() in one step.
void save(const Profile& profile);

Device with_profile(Device device, const Profile& profile);

// Without one of this build, it takes the timings and verdicts of another's, but no admission. One
// that is damaged or for another driver is passed over, with a warning.
Device with_saved_profile(const Device& device);

}  // namespace anyfp4::core
