// A layer has its GPU's native kernels checked, once, and a check that fails only costs speed.
// A script stands in for `anyfp4 tune`, which tune_test.cpp covers.

#include <gmock/gmock.h>

#include <fstream>
#include <thread>

#include "paper_gpu.h"
#include "plan/family.h"

namespace anyfp4::core {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::StartsWith;

constexpr const char* kNative = "sm120_tiled_nvfp4_256x128";

class AdmissionTest : public PaperGpuTest {
 protected:
  void install(const std::string& commands) {
    const fs::path program = folder() / "program";
    std::ofstream(program) << "#!/bin/sh\necho \"$@\" >> " << folder() / "calls" << '\n'
                           << commands;
    fs::permissions(program, fs::perms::owner_all);
    set("ANYFP4_PROGRAM", program);
  }

  // One that passes every native kernel but `dropped`, after a while.
  void install_passing(std::string_view dropped = {}) {
    Profile profile{key_of(gpu().device())};
    for (const Kernel& kernel : all_kernels()) {
      if (device_refusal(kernel, gpu().device()) != nullptr) continue;
      const Verdict verdict = kernel.name == dropped ? Verdict::kDropped : Verdict::kPassed;
      profile.kernels.emplace_back(kernel.name, KernelRecord{verdict, "it trapped"});
    }
    const fs::path verdicts = folder() / "verdicts";
    std::ofstream(verdicts) << dump(describe(profile));
    install(fmt::format("sleep 0.1; echo a report; mv '{}' '{}'", verdicts.string(),
                        profile_path(profile.key).string()));
  }

  std::string calls() const {
    std::ifstream file(folder() / "calls");
    return {std::istreambuf_iterator(file), {}};
  }

  void expect_only_slower(const std::string& cause) const {
    const auto [kernel, said] = make_layer();
    EXPECT_THAT(kernel, StartsWith("sm89_fp8"));
    EXPECT_THAT(said, HasSubstr(cause));
    EXPECT_EQ(std::count(said.begin(), said.end(), '\n'), 1) << said;
    EXPECT_EQ(make_layer(), std::pair(kernel, std::string()));
  }
};

TEST_F(AdmissionTest, TheFirstLayerThatWouldGainGetsNativeKernels) {
  install_passing();
  EXPECT_EQ(make_layer(Precision::kA16).second, "");
  EXPECT_EQ(calls(), "");
  for (int layer = 0; layer < 2; ++layer) {
    EXPECT_THAT(make_layer(), testing::Pair(kNative, ""));
  }
  EXPECT_EQ(calls(), "tune --device cpu --no-layers\n");
}

// Each has a backend and a lock of its own, as a process would.
TEST_F(AdmissionTest, EightThatStartTogetherCheckOnce) {
  install_passing();
  const std::array<PaperGpu, 8> gpus;
  std::vector<std::jthread> threads;
  threads.reserve(gpus.size());
  for (const PaperGpu& own : gpus) {
    threads.emplace_back([&own] {
      const Layer layer(InPlaceSpec{.inputs = 4096, .outputs = 4096, .precision = Precision::kA4},
                        own);
      EXPECT_STREQ(layer.plan({.tokens = 8192}).kernel().name, "sm120_nvfp4_256x128");
    });
  }
  threads.clear();
  EXPECT_EQ(calls(), "tune --device cpu --no-layers\n");
}

TEST_F(AdmissionTest, ADroppedKernelIsNamedAndNotUsed) {
  install_passing(kNative);
  const auto [kernel, said] = make_layer();
  EXPECT_THAT(kernel, StartsWith("sm120_tiled_nvfp4_128x"));
  EXPECT_THAT(said,
              testing::ContainsRegex("sm120_tiled_nvfp4_256x128 is dropped on .*: it trapped"));
}

TEST_F(AdmissionTest, ANewBuildChecksAgain) {
  Profile older{key_of(gpu().device()), {{kNative, {Verdict::kPassed}}}};
  older.key.build = "older";
  save(older);
  install_passing();
  EXPECT_THAT(make_layer(), testing::Pair(kNative, ""));
  EXPECT_NE(calls(), "");
}

TEST_F(AdmissionTest, TurnedOff) {
  install_passing();
  set("ANYFP4_AUTO_TUNE", "0");
  expect_only_slower("ANYFP4_AUTO_TUNE is 0");
  EXPECT_EQ(calls(), "");
}

// It tunes the CPU, which says nothing of this GPU.
TEST_F(AdmissionTest, TheBuildsOwnTuneIsFoundAndRun) {
  expect_only_slower("anyfp4 gave no verdict");
  const Device& cpu = cpu_backend().device();
  EXPECT_EQ(with_saved_profile(cpu).tuning[find_kernel("cpu_simd")].verdict, Verdict::kPassed);
}

TEST_F(AdmissionTest, AProgramThatIsMissing) {
  set("ANYFP4_PROGRAM", folder() / "absent");
  expect_only_slower("absent: No such file");
}

TEST_F(AdmissionTest, AProgramThatFails) {
  install("echo 'tuning needs about 3 GB free' >&2; echo more >&2; exit 2");
  expect_only_slower("tuning needs about 3 GB free");
  EXPECT_EQ(calls(), "tune --device cpu --no-layers\n");
}

TEST_F(AdmissionTest, AProgramThatDies) {
  install("kill -9 $$");
  expect_only_slower("gave no verdict for this build");
}

// Permissions wouldn't stop root, so a file is in the way.
TEST_F(AdmissionTest, AHomeThatCannotBeWritten) {
  install_passing();
  set("ANYFP4_CACHE_DIR", folder() / "program" / "cache");
  expect_only_slower("can't write in");
  EXPECT_EQ(calls(), "");
}

TEST_F(AdmissionTest, Mxfp4At16BitsIsToldOnceWhatItMisses) {
  install_passing();
  EXPECT_THAT(make_layer(Precision::kA16, Format::kMxfp4).second, HasSubstr("ANYFP4_PRECISION=a8"));
  EXPECT_EQ(make_layer(Precision::kA16, Format::kMxfp4).second, "");
  EXPECT_THAT(make_layer(Precision::kA8, Format::kMxfp4),
              testing::Pair(StartsWith("sm120_tiled_mxfp8"), ""));
}

}  // namespace
}  // namespace anyfp4::core
