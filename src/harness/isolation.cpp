#include "harness/isolation.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <optional>
#include <system_error>
#include <thread>

namespace anyfp4::core {
namespace {

using Clock = std::chrono::steady_clock;

Outcome attempt(const Job& job) {
  try {
    return {.result = job()};
  } catch (const Error& error) {
    return {error.status(), error.what()};
  } catch (const std::bad_alloc&) {
    return {ANYFP4_OUT_OF_MEMORY, "out of memory"};
  } catch (const std::exception& error) {
    return {ANYFP4_INTERNAL_ERROR, error.what()};
  }
}

// Writes a line of JSON for each job, up to the first that fails. An exception must end the child,
// which would otherwise unwind into its copy of the parent's frames.
[[noreturn]] void serve(std::span<const Job> jobs, int pipe) try {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(STDERR_FILENO, STDOUT_FILENO);  // What a library prints mustn't get into a report.
  for (const Job& job : jobs) {
    const Outcome outcome = attempt(job);
    const std::string line = dump(Report::array({outcome.status, outcome.failure, outcome.result}));
    dprintf(pipe, "%s\n", line.c_str());
    if (outcome.status != ANYFP4_OK) break;
  }
  _exit(0);
} catch (...) {
  _exit(1);
}

class Child {
 public:
  explicit Child(std::span<const Job> jobs) {
    std::array<int, 2> ends{};
    std::fflush(nullptr);
    pid_ = pipe(ends.data()) == 0 ? fork() : -1;
    if (pid_ < 0) {
      throw std::system_error(errno, std::generic_category(), "starting a child process");
    }
    if (pid_ == 0) serve(jobs, ends[1]);
    close(ends[1]);
    pipe_ = ends[0];
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    stop();
    close(pipe_);
  }

  Outcome next(double seconds) {
    const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
    while (received_.find('\n') == std::string::npos) {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
      if (left.count() <= 0) {
        return {ANYFP4_DEVICE_ERROR, fmt::format("it didn't finish within {:g} s", seconds)};
      }
      pollfd waiting{.fd = pipe_, .events = POLLIN};
      if (poll(&waiting, 1, static_cast<int>(left.count())) <= 0) continue;
      std::array<char, 4096> buffer{};
      const ssize_t count = read(pipe_, buffer.data(), buffer.size());
      if (count <= 0) return {ANYFP4_DEVICE_ERROR, how_it_ended(stop())};
      received_.append(buffer.data(), count);
    }
    const size_t end = received_.find('\n');
    const Report line = Report::parse(received_.substr(0, end));
    received_.erase(0, end + 1);
    return {line[0], line[1], line[2]};
  }

 private:
  static std::string how_it_ended(int status) {
    if (!WIFSIGNALED(status)) {
      return fmt::format("its process exited with status {}", WEXITSTATUS(status));
    }
    // NOLINTNEXTLINE(concurrency-mt-unsafe)
    return fmt::format("its process died: {}", strsignal(WTERMSIG(status)));
  }

  // A process that is stuck in a driver outlives even SIGKILL, so the wait has a limit too.
  int stop() {
    int status = 0;
    if (pid_ == 0) return status;
    kill(pid_, SIGKILL);
    const auto deadline = Clock::now() + std::chrono::seconds(10);
    while (waitpid(pid_, &status, WNOHANG) == 0 && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
    pid_ = 0;
    return status;
  }

  pid_t pid_ = 0;
  int pipe_ = -1;
  std::string received_;
};

}  // namespace

std::vector<Outcome> run_isolated(std::span<const Job> jobs, double seconds_each,
                                  const std::function<void(size_t job)>& on_start) {
  std::vector<Outcome> outcomes;
  std::optional<Child> child;
  for (size_t job = 0; job < jobs.size(); ++job) {
    if (on_start) on_start(job);
    if (!child) child.emplace(jobs.subspan(job));
    if (outcomes.emplace_back(child->next(seconds_each)).status != ANYFP4_OK) child.reset();
  }
  return outcomes;
}

}  // namespace anyfp4::core
