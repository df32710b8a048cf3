// The commands, apart from their argument parsing. Each returns the exit status.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "format/names.h"

namespace anyfp4::cli {

constexpr int kSuccess = 0;
constexpr int kFailedCheck = 1;
constexpr int kBadInput = 2;

// An option that wasn't given is empty.
template <typename Enum>
std::optional<Enum> parse_option(const char* what, const std::string& text) {
  if (text.empty()) return {};
  return core::parse<Enum>(what, text);
}

struct PlanOptions {
  std::string path;
  std::string gpu;
  std::string precision;
  std::vector<int64_t> tokens;
  int64_t tensor_parallel = 1;
  int64_t expert_parallel = 1;
  bool why = false;
  bool json = false;
};

int plan(const PlanOptions& options);

// What `check` and `bench` share.
struct RunOptions {
  std::string device;
  std::string dtype = "bf16";
  std::string kernel;
  std::string layout;
  std::string precision;
  std::vector<int64_t> tokens;
  bool json = false;
};

int check(const std::string& path, const RunOptions& options);

struct BenchOptions {
  RunOptions run;
  std::string preset;
  std::vector<std::string> linear;
  std::vector<std::string> moe;
  std::vector<std::string> formats;
  std::string routing = "uniform";
  bool atomic_sum = false;
};

int bench(const BenchOptions& options);

struct QuantizeOptions {
  std::string in;
  std::string out;
  std::string format = "nvfp4";
  std::string scales = "search";
  std::vector<std::string> ignore;
  std::vector<std::string> only;
  bool json = false;
};

int quantize(const QuantizeOptions& options);

struct TuneOptions {
  std::string device;
  double seconds = 30;
  std::optional<bool> layers;  // whether to time whole layers too
  bool json = false;
};

int tune(const TuneOptions& options);

struct SupportOptions {
  bool markdown = false;
  bool json = false;
};

int support(const SupportOptions& options);

}  // namespace anyfp4::cli
