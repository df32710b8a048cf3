#include "layer/admission.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "base/environment.h"
#include "base/error.h"
#include "base/paths.h"
#include "base/warn.h"
#include "plan/family.h"
#include "plan/profile.h"

namespace anyfp4::core {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSwitch = "ANYFP4_AUTO_TUNE";

class Descriptor {
 public:
  Descriptor(int number, const std::string& what) : number_(number) {
    require(number >= 0, "{}: {}", what, std::generic_category().message(errno));
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }

  int number() const { return number_; }

 private:
  int number_;
};

// The library, or the program that has it built in.
fs::path own_file() {
  Dl_info info{};
  link_map* map = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_file), &info, reinterpret_cast<void**>(&map),
          RTLD_DL_LINKMAP);
  return fs::canonical(map != nullptr && *map->l_name != 0 ? map->l_name : "/proc/self/exe");
}

// The three places are those of a wheel, of `cmake --install` and of a build tree.
fs::path find_program() {
  if (std::string given = environment("ANYFP4_PROGRAM"); !given.empty()) return given;
  const fs::path folder = own_file().parent_path();
  for (const char* name : {"anyfp4", ANYFP4_BIN_FROM_LIB "/anyfp4", "../anyfp4"}) {
    if (fs::is_regular_file(path_in(folder, name))) return path_in(folder, name);
  }
  fail(ANYFP4_INVALID_ARGUMENT, "the program anyfp4 is not beside {}: set ANYFP4_PROGRAM",
       own_file().string());
}

// Returns the first line of what it wrote to stderr. That goes to a file, since a pipe could be
// held open for ever by a kernel that hangs. The program limits each kernel's time itself.
std::string run_tune(std::string program, std::string device) {
  const Descriptor errors(memfd_create("anyfp4", MFD_CLOEXEC), "can't make a file in memory");
  std::string command = "tune";
  std::string option = "--device";
  std::string brief = "--no-layers";
  const std::array<char*, 6> arguments = {program.data(), command.data(), option.data(),
                                          device.data(),  brief.data(),   nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, errors.number(), STDERR_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t child = 0;
  const int failure =
      posix_spawn(&child, program.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  require(failure == 0, "can't run {}: {}", program, std::generic_category().message(failure));
  // Where the caller reaps children itself this fails, but only once the child has ended.
  TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));

  std::string said(1024, 0);
  said.resize(std::max<ssize_t>(pread(errors.number(), said.data(), said.size(), 0), 0));
  return said.substr(0, said.find('\n'));
}

bool has_untested_kernel(const Device& device) {
  return std::any_of(all_kernels().begin(), all_kernels().end(), [&](const Kernel& kernel) {
    return needs_admission(kernel) && device.tuning[kernel].verdict == Verdict::kUntested &&
           kernel.family->device_refusal(kernel, device) == nullptr;
  });
}

void check(const Backend& backend) {
  const std::string asked = environment(kSwitch);
  require(asked.empty() || asked == "1", "{} is {}", kSwitch, asked);
  const fs::path program = find_program();
  const fs::path profile = profile_path(key_of(backend.device()));
  require(!profile.empty(), "there is nowhere to keep the verdict: set ANYFP4_CACHE_DIR");
  std::error_code reported_below;
  fs::create_directories(profile.parent_path(), reported_below);

  // Of processes that start together, one checks and the others then read its verdict. A file
  // system without locks only costs each of them the check.
  const std::string path = profile.string() + ".lock";
  const Descriptor lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666),
                        "can't write in " + profile.parent_path().string());
  TEMP_FAILURE_RETRY(flock(lock.number(), LOCK_EX));
  std::string said;
  try {
    if (has_untested_kernel(*backend.tuned_device())) said = run_tune(program, backend.name());
  } catch (const Error& error) {
    said = error.what();
  }
  flock(lock.number(), LOCK_UN);  // Closing wouldn't, if another thread has forked meanwhile.
  require(!has_untested_kernel(*backend.tuned_device()), "{}",
          said.empty() ? program.string() + " gave no verdict for this build" : said);
}

}  // namespace

void admit_native_kernels(const Backend& backend) {
  const std::string& gpu = backend.device().name;
  try {
    check(backend);
  } catch (const std::runtime_error& error) {
    return warn_once(fmt::format(
        "{} has native FP4 kernels, which are used once `anyfp4 tune` has checked them on it. That "
        "wasn't done now: {}",
        gpu, error.what()));
  }
  const auto device = backend.tuned_device();
  for (const Kernel& kernel : all_kernels()) {
    if (const KernelRecord& record = device->tuning[kernel]; record.verdict == Verdict::kDropped) {
      warn_once(fmt::format("{} is dropped on {}: {}", kernel.name, gpu, record.reason));
    }
  }
}

}  // namespace anyfp4::core
