// Times every kernel on an H100, and fits the planner's constants to those times.
//
//   fit_planner measure TIMES.csv       needs the GPU
//   fit_planner fit TIMES.csv [PREFIX]  prints each constant beside its fitted value
//
// With a prefix, only the constants whose names start with it may change.

#include <fstream>
#include <map>
#include <sstream>

#include "base/output_file.h"
#include "format/names.h"
#include "harness/benchmark.h"
#include "plan/fitted.h"
#include "plan/planner.h"

using namespace anyfp4::core;  // NOLINT(google-build-using-namespace)

namespace {

struct Case {
  int64_t rows = 0;  // N, or an expert's I
  int64_t columns = 0;
  int64_t experts = 0;
  int64_t top_k = 1;
};

// None is a shape of the benchmarks, so those show how well the fit carries over.
constexpr std::array<Case, 14> kCases = {{{1024, 2048},
                                          {2560, 2560},
                                          {5120, 2048},
                                          {2048, 8192},
                                          {7168, 5120},
                                          {3584, 18944},
                                          {14336, 4096},
                                          {27648, 5120},
                                          {704, 2816, 128, 8},
                                          {1408, 2048, 64, 6},
                                          {512, 1024, 256, 8},
                                          {1856, 2688, 128, 6},
                                          {1536, 4096, 32, 4},
                                          {7168, 4096, 8, 2}}};
constexpr std::array<int64_t, 12> kBatches = {1, 2, 6, 12, 24, 48, 96, 200, 400, 800, 2000, 6000};

// A kernel that is estimated to be slower than the best by more than this is never a near choice.
constexpr double kWorthTiming = 2.5;
constexpr double kBudgetUs = 3000;

Problem problem_of(const Case& own, Format format, int64_t tokens) {
  const int block = usual_block(format);
  Problem problem{.first = {format, block, own.rows, own.columns},
                  .experts = own.experts,
                  .precision = Precision::kA8,
                  .tokens = tokens,
                  .top_k = own.top_k};
  if (own.experts > 0) {
    problem.first.rows *= 2;
    problem.down = {format, block, own.columns, own.rows};
  }
  return problem;
}

void measure(const std::string& path) {
  const Backend& backend = find_backend("cuda");
  const Device& device = backend.device();
  std::string times = "format,rows,columns,experts,top_k,tokens,kernel,k_blocks,narrow_blocks,us\n";
  for (size_t index = 0; const Case& own : kCases) {
    const Format format = index++ % 2 == 0 ? Format::kNvfp4 : Format::kMxfp4;
    const WeightShape shape{format, usual_block(format), own.rows, own.columns};
    Synthetic random;
    LayerSpec spec = own.experts > 0 ? random.moe(shape, own.experts, ActivationKind::kSwiglu)
                                     : random.linear(shape);
    spec.precision = Precision::kA8;
    const std::vector<Layer> copies = cold_copies(spec, backend);
    for (const int64_t tokens : kBatches) {
      const Problem problem = problem_of(own, format, tokens);
      const Inputs inputs = random_inputs(random, spec, tokens, own.top_k, Dtype::kBf16);
      const Benchmark benchmark(copies, spec, inputs);
      // The portable kernels are the only ones on other GPUs, so they compete among themselves.
      std::map<std::pair<const Family*, Precision>, double> best;
      std::vector<Plan> plans;
      for (const Kernel& kernel : all_kernels()) {
        if (refusal(kernel, problem, device) != nullptr) continue;
        if (drawback(kernel, problem, device) != nullptr) continue;
        const double us = plans.emplace_back(plan_for(kernel, problem, device)).estimated_us;
        double& least = best.try_emplace({kernel.family, kernel.precision()}, us).first->second;
        least = std::min(least, us);
      }
      for (const Plan& plan : plans) {
        if (plan.estimated_us > kWorthTiming * best[{plan.kernel().family, plan.precision()}]) {
          continue;
        }
        times += fmt::format("{},{},{},{},{},{},{},{},{},{:.2f}\n", name_of(format), own.rows,
                             own.columns, own.experts, own.top_k, tokens, plan.kernel().name,
                             plan.first.k_blocks, plan.first.narrow_blocks,
                             benchmark.time_us(plan, true, kBudgetUs));
      }
    }
  }
  const Pending pending(path);
  write_file(pending.partial(), times);
  pending.publish();
}

struct Sample {
  Problem problem;
  Plan plan;
  double us = 0;
  size_t batch = 0;  // those of one layer and one count of tokens have the same
};

std::vector<Sample> read_samples(const std::string& path, const Device& device) {
  std::ifstream file(path);
  std::string line;
  require(static_cast<bool>(std::getline(file, line)), "{} can't be read", path);
  std::map<std::array<int64_t, 4>, size_t> batches;
  std::vector<Sample> samples;
  while (std::getline(file, line)) {
    std::replace(line.begin(), line.end(), ',', ' ');
    std::istringstream fields(line);
    std::string format;
    std::string kernel;
    Case own;
    int64_t tokens = 0;
    Launch timed;
    double us = 0;
    fields >> format >> own.rows >> own.columns >> own.experts >> own.top_k >> tokens >> kernel >>
        timed.k_blocks >> timed.narrow_blocks >> us;
    require(
        fields && us > 0 && std::min<int64_t>({own.rows, own.columns, tokens, timed.k_blocks}) > 0,
        "{}: line {} is not a time", path, samples.size() + 2);
    const Problem problem = problem_of(own, parse<Format>("format", format), tokens);
    // The constants decide these two, so other constants might not give what was timed.
    Plan plan = forced_plan(find_kernel(kernel), problem, device);
    plan.first.k_blocks = timed.k_blocks;
    plan.first.narrow_blocks = timed.narrow_blocks;
    const auto batch =
        batches.try_emplace({own.rows, own.columns, own.experts, tokens}, batches.size());
    samples.push_back({problem, plan, us, batch.first->second});
  }
  require(!samples.empty(), "{} has no times", path);
  return samples;
}

double estimate_us(const Sample& sample, const Device& device) {
  return sample.plan.kernel().family->estimate_us(sample.plan, sample.problem, device);
}

struct Score {
  double error = 0;  // the root mean square of log(estimate / time)
  double loss = 0;   // how much slower the planner's choice is than the fastest, on average

  // What users feel is the choice, and the error keeps the models true between the samples.
  double penalty() const { return error + 4 * loss; }
};

Score score_of(const std::vector<Sample>& samples, const Device& device) {
  struct Contest {
    double lowest_estimate = INFINITY;
    double chosen_us = 0;
    double best_us = INFINITY;
  };
  std::map<std::pair<size_t, Precision>, Contest> contests;
  double squares = 0;
  for (const Sample& sample : samples) {
    const double estimate = estimate_us(sample, device);
    squares += std::pow(std::log(estimate / sample.us), 2);
    for (const Precision allowed : {Precision::kA16, Precision::kA8}) {
      if (sample.plan.precision() > allowed) continue;
      Contest& own = contests[{sample.batch, allowed}];
      const double handicap = handicap_of(sample.plan.precision());
      own.best_us = std::min(own.best_us, handicap * sample.us);
      if (handicap * estimate < own.lowest_estimate) {
        own.lowest_estimate = handicap * estimate;
        own.chosen_us = handicap * sample.us;
      }
    }
  }
  double losses = 0;
  for (const auto& [key, own] : contests) losses += own.chosen_us / own.best_us - 1;
  return {std::sqrt(squares / static_cast<double>(samples.size())),
          losses / static_cast<double>(contests.size())};
}

// The models have corners, from max() and ceil(), so this is a search and needs no gradient: each
// constant in turn is scaled up or down for as long as that helps, by ever smaller factors.
void search(const std::vector<Sample>& samples, const Device& device, std::string_view prefix) {
  // Where the samples say little about a constant, it stays as it is.
  constexpr double kLeastGain = 2e-4;
  double penalty = score_of(samples, device).penalty();
  const auto improves = [&](const Fitted& constant, double factor) {
    if (!std::string_view(constant.name()).starts_with(prefix)) return false;
    const double before = constant;
    constant.vary(before * factor);
    const double tried = score_of(samples, device).penalty();
    if (tried < penalty - kLeastGain) {
      penalty = tried;
      return true;
    }
    constant.vary(before);
    return false;
  };
  for (const double factor : {1.3, 1.1, 1.03}) {
    for (bool moved = true; moved;) {
      moved = false;
      for (const Fitted* constant : Fitted::all()) {
        moved |= improves(*constant, factor) || improves(*constant, 1 / factor);
      }
    }
  }
}

void fit(const std::string& path, std::string_view prefix) {
  const Device device = describe_gpu(90, ANYFP4_ALL_IMAGES);
  const std::vector<Sample> samples = read_samples(path, device);
  const auto summary = [&] {
    const Score score = score_of(samples, device);
    return fmt::format("estimates are {:.1f}% off (RMS), and their choice loses {:.1f}%",
                       100 * score.error, 100 * score.loss);
  };
  std::map<std::string, double> in_use;
  for (const Fitted* constant : Fitted::all()) in_use[constant->name()] = *constant;
  const std::string before = summary();
  search(samples, device, prefix);

  fmt::print("{:<44}{:>10}{:>10}\n", "constant", "in use", "fitted");
  for (const Fitted* constant : Fitted::all()) {
    fmt::print("{:<44}{:>10.4g}{:>10.4g}\n", constant->name(), in_use[constant->name()],
               static_cast<double>(*constant));
  }
  fmt::print("\nOver {} times:\n  in use: {}\n  fitted: {}\n", samples.size(), before, summary());
}

}  // namespace

int main(int count, char** arguments) {
  try {
    const std::string command = count >= 3 ? arguments[1] : "";
    if (command == "measure" && count == 3) {
      measure(arguments[2]);
    } else {
      require(command == "fit" && count <= 4,
              "usage: fit_planner measure TIMES.csv, or fit_planner fit TIMES.csv [PREFIX]");
      fit(arguments[2], count == 4 ? arguments[3] : "");
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "fit_planner: %s\n", error.what());
    return 2;
  }
}
