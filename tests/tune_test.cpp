// Whatever a candidate does, it is dropped with its reason and the rest go on.

#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>
#include <unistd.h>

#include <csignal>

#include "device_test.h"
#include "faults.h"
#include "harness/tuner.h"
#include "harness/workbench.h"

#if ANYFP4_WITH_CUDA
#include "cuda/runtime.h"
#endif

namespace anyfp4::core {
namespace {

using testing::ContainsRegex;

// Runs a real kernel, and then goes wrong.
class Saboteur : public Launcher {
 public:
  Saboteur(const Launcher& real, Fault fault) : real_(&real), fault_(fault) {}

  void prepare(const Kernel& kernel, const Packed& weights, Dtype dtype,
               const Backend& backend) const override {
    real_->prepare(kernel, weights, dtype, backend);
  }

  void run(const Work& work, const Plan& plan) const override {
    real_->run(work, plan);
    if (work.problem.is_moe() || fault_ == Fault::kNone) return;
#if ANYFP4_WITH_CUDA
    if (work.backend->device().is_gpu()) {
      return check_cuda(static_cast<cudaError_t>(launch_fault(fault_, work.out, work.queue.stream)),
                        "launching a kernel");
    }
#endif
    if (fault_ == Fault::kTrap) std::raise(SIGKILL);
    if (fault_ == Fault::kHang) pause();
    require(fault_ != Fault::kTooMuchSharedMemory, "failed while launching a kernel");
    *static_cast<uint16_t*>(work.out) = 0x5555;
  }

 private:
  const Launcher* real_;
  Fault fault_;
};

// Tuning forks, so it needs a process that has started neither CUDA nor OpenMP. This style of death
// test runs the test again in a new one, up to the statement.
void in_a_new_process(const std::function<void()>& test) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    testing::TestPartResultArray failures;
    {
      const testing::ScopedFakeTestPartResultReporter reporter(&failures);
      test();
    }
    for (int i = 0; i < failures.size(); ++i) std::cerr << failures.GetTestPartResult(i);
    std::_Exit(failures.size());
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

class TuneTest : public DeviceTest {
 protected:
  void SetUp() override {
    if (GTEST_FLAG_GET(internal_run_death_test).empty()) DeviceTest::SetUp();
  }
};

INSTANTIATE_TEST_SUITE_P(On, TuneTest, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

TEST_P(TuneTest, SurvivesCandidatesThatGoWrong) {
  in_a_new_process([] {
    const char* trapped = on_gpu() ? "CUDA failed" : "its process died";
    const std::vector<std::pair<Fault, const char*>> cases = {
        {Fault::kTrap, trapped},
        {Fault::kNone, ""},
        {Fault::kTooMuchSharedMemory, "failed while launching a kernel"},
        {Fault::kWrongAnswer, "1 outputs were wrong .* element 0 is"},
        {Fault::kHang, "didn't finish within 6 s"},
        {Fault::kNone, ""}};
    Survey candidates;
    for (const auto& [fault, reason] : cases) {
      candidates.candidates.push_back({reason, [fault = fault] {
                                         Kernel kernel =
                                             find_kernel(on_gpu() ? "sm80_scalar" : "cpu_simd");
                                         const Saboteur saboteur(*kernel.launcher, fault);
                                         kernel.launcher = &saboteur;
                                         return Workbench(backend()).examine(kernel);
                                       }});
    }
    const Profile profile = tune(candidates, 6);
    ASSERT_EQ(profile.kernels.size(), cases.size());
    for (const auto& [reason, record] : profile.kernels) {
      EXPECT_EQ(record.verdict, reason.empty() ? Verdict::kPassed : Verdict::kDropped)
          << record.reason;
      EXPECT_THAT(record.reason, ContainsRegex(reason + ".*"));
    }
  });
}

TEST(Tune, RunningOutOfMemoryDropsNothing) {
  in_a_new_process([] {
    const Survey candidates{{},
                            {{"greedy", []() -> std::vector<Timing> { throw std::bad_alloc(); }}}};
    EXPECT_THAT([&] { tune(candidates, 60); },
                testing::ThrowsMessage<Error>(testing::HasSubstr("nothing was saved")));
  });
}

}  // namespace
}  // namespace anyfp4::core
