// Profiles are saved whole, admit kernels only for their own GPU, and never stop a layer.

#include "plan/profile.h"

#include <gmock/gmock.h>

#include <fstream>

#include "paper_gpu.h"

namespace anyfp4::core {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

int64_t verdicts_in(const Device& device) {
  return std::count_if(all_kernels().begin(), all_kernels().end(), [&](const Kernel& kernel) {
    return device.tuning[kernel].verdict != Verdict::kUntested;
  });
}

class ProfileTest : public PaperGpuTest {
 protected:
  Profile admitting() const {
    return {key_of(gpu().device()), {{"sm120_nvfp4_256x128", {Verdict::kPassed}}}};
  }

  std::string warnings_on_loading() const {
    testing::internal::CaptureStderr();
    EXPECT_EQ(verdicts_in(with_saved_profile(gpu().device())), 0);
    return testing::internal::GetCapturedStderr();
  }
};

TEST_F(ProfileTest, AdmitsAKernelForLaterLayers) {
  set("ANYFP4_AUTO_TUNE", "0");
  const auto [kernel, said] = make_layer();
  EXPECT_THAT(kernel, testing::StartsWith("sm89_fp8"));
  EXPECT_THAT(said, HasSubstr("used once `anyfp4 tune` has checked them"));
  EXPECT_EQ(make_layer(), std::pair(kernel, std::string()));

  save(admitting());
  EXPECT_EQ(make_layer(), std::pair(std::string("sm120_nvfp4_256x128"), std::string()));
  const fs::path folder = profile_path(admitting().key).parent_path();
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
}

TEST_F(ProfileTest, OneForAnotherGpuIsNotSeen) {
  Profile profile = admitting();
  profile.key.gpu = "another";
  save(profile);
  EXPECT_EQ(warnings_on_loading(), "");
}

TEST_F(ProfileTest, OneForAnotherDriverIsIgnoredWithAWarning) {
  Profile profile = admitting();
  profile.key.driver = "older";
  save(profile);
  EXPECT_THAT(warnings_on_loading(), HasSubstr("made with another driver"));
  EXPECT_EQ(warnings_on_loading(), "");
}

TEST_F(ProfileTest, OneOfAnotherBuildAdmitsNothing) {
  Profile profile = admitting();
  profile.key.build = "older";
  save(profile);
  EXPECT_EQ(warnings_on_loading(), "");
}

// It is as `anyfp4 tune` left it on an H100.
TEST_F(ProfileTest, TheFirstReleasesStillCounts) {
  const fs::path stored = *fs::directory_iterator(FIXTURES "/../releases/0.1.0/cache");
  const Profile profile = read_profile_file(stored);
  EXPECT_EQ(describe(profile), Report::parse(std::ifstream(stored)));

  Device h100 = describe_gpu(90, ANYFP4_ALL_IMAGES);
  h100.name = profile.key.gpu;
  h100.driver = profile.key.driver;
  const fs::path folder = profile_path(key_of(h100)).parent_path();
  fs::create_directories(folder);
  fs::copy(stored, folder);
  const Device tuned = with_saved_profile(h100);
  ASSERT_EQ(profile.kernels.size(), 34);
  for (const auto& [name, record] : profile.kernels) {
    EXPECT_EQ(describe(tuned.tuning[find_kernel(name)]), describe(record));
  }
}

TEST_F(ProfileTest, ADamagedOneIsIgnoredWithAWarning) {
  save(admitting());
  const auto changed = [&](const char* pointer, const Report& value) {
    Report json = describe(admitting());
    json[Report::json_pointer(pointer)] = value;
    return dump(json);
  };
  const Report timing = {
      {"tokens", 1}, {"tokens_per_expert", 1}, {"flops", 1}, {"us", 0}, {"estimated_us", 1}};
  for (const auto& [content, cause] :
       {std::pair{std::string(), "parse error"},
        {dump(describe(admitting())).substr(0, 90), "parse error"},
        {"\x1b[2J", "parse error"},
        {std::string(9999, '['), "nested too deeply"},
        {std::string(2 << 20, ' '), "too large"},
        {changed("/version", 2), "its version is 2"},
        {changed("/build", "renamed"), "another GPU, driver or build"},
        {changed("/sm_count", 1e30), "sm_count is"},
        {changed("/kernels", 3), "number"},
        {changed("/kernels/sm120_nvfp4_256x128/passed", "yes"), "boolean"},
        {changed("/kernels/sm120_nvfp4_256x128/timings/0", timing), "us is 0"}}) {
    std::ofstream(profile_path(admitting().key)) << content;
    const std::string said = warnings_on_loading();
    EXPECT_THAT(said, HasSubstr(cause));
    EXPECT_THAT(said, testing::Not(HasSubstr("\x1b")));
  }
}

TEST_F(ProfileTest, AFailedSaveLeavesNothingBehind) {
  const fs::path path = profile_path(admitting().key);
  fs::create_directories(path / "in the way");
  EXPECT_THAT([&] { save(admitting()); }, testing::ThrowsMessage<Error>(HasSubstr("can't write")));
  EXPECT_EQ(std::distance(fs::directory_iterator(path.parent_path()), {}), 1);
}

// Later releases must read this as it stands.
TEST(Profile, VersionOneOpensWhole) {
  const Report json = Report::parse(R"({
    "version": 1, "gpu": "A GPU", "capability": 120, "sm_count": 170, "driver": "580.95.05 CUDA 13.0",
    "build": "0.1.0+0123456789ab",
    "kernels": {
      "sm80_decode_2": {"passed": true, "timings": [
        {"tokens": 2, "tokens_per_expert": 2.0, "flops": 1.0e8, "us": 12.5, "estimated_us": 11.0}]},
      "sm120_nvfp4_128x32": {"passed": false, "reason": "it didn't finish within 30 s"},
      "a_kernel_since_removed": {"passed": true, "timings": []}}})");
  const Profile profile = read_profile(json);
  EXPECT_EQ(describe(profile), json);
  const Device device = with_profile(describe_gpu(120), profile);
  EXPECT_EQ(verdicts_in(device), 2);
}

}  // namespace
}  // namespace anyfp4::core
