#include <CLI/CLI.hpp>
#include <cstdio>

#include "commands.h"
#include "output.h"

namespace anyfp4::cli {
namespace {

void add_tokens(CLI::App& command, std::vector<int64_t>& tokens, const std::string& usual) {
  command.add_option("--tokens", tokens, "Batch sizes, with commas (default: " + usual + ")")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(1, 1 << 30).description(""));
}

void add_device(CLI::App& command, std::string& device) {
  command.add_option("--device", device, "cpu, cuda or cuda:N (default: the GPU if there is one)");
}

void add_run_options(CLI::App& command, RunOptions& options, const std::string& usual_tokens) {
  add_device(command, options.device);
  add_tokens(command, options.tokens, usual_tokens);
  command.add_option("--dtype", options.dtype, "bf16 (default), fp16, or on the CPU fp32");
  command.add_option("--precision", options.precision, "The lowest allowed: a16, a8 or a4");
  command.add_option("--kernel", options.kernel, "Force a kernel by name");
  command.add_option("--layout", options.layout, "Force a GPU layout: tiled or blackwell");
  command.add_flag("--json", options.json, "Print JSON");
}

int run(int argc, char** argv) {
  CLI::App app("FP4 linear and mixture-of-experts layers on any NVIDIA GPU or a CPU", "anyfp4");
  app.set_version_flag("--version", "anyfp4 " ANYFP4_VERSION);
  app.require_subcommand(1);

  PlanOptions plan_options;
  CLI::App& plan_command = *app.add_subcommand(
      "plan", "Show whether a model fits, and its kernels; needs no weights and no GPU");
  plan_command
      .add_option("path", plan_options.path, "A folder, or with the Python package a hub id")
      ->required();
  plan_command.add_option("--gpu", plan_options.gpu,
                          "Such as rtx5090, sm_120 or cpu (default: this machine's device)");
  plan_command.add_option("--precision", plan_options.precision,
                          "a16, a8 or a4 (default: what the checkpoint declares)");
  add_tokens(plan_command, plan_options.tokens, "1,4096");
  plan_command.add_option("--tp", plan_options.tensor_parallel, "Tensor-parallel ranks");
  plan_command.add_option("--ep", plan_options.expert_parallel, "Expert-parallel ranks");
  plan_command.add_flag("--why", plan_options.why, "Say why each other kernel was passed over");
  plan_command.add_flag("--json", plan_options.json, "Print JSON");

  std::string check_path;
  RunOptions check_options;
  CLI::App& check_command = *app.add_subcommand(
      "check", "Run a checkpoint's FP4 layers, compare them with the reference, and time them");
  check_command.add_option("path", check_path, "The checkpoint's folder")->required();
  add_run_options(check_command, check_options, "1,16,200");

  BenchOptions bench_options;
  CLI::App& bench_command =
      *app.add_subcommand("bench", "Time random layers against the floor of this device");
  auto* preset = bench_command.add_option("--preset", bench_options.preset,
                                          "h100: the cells of bench/h100.csv");
  preset->check(CLI::IsMember({"h100"}));
  bench_command.add_option("--linear", bench_options.linear, "NxK (default: 4096x4096)")
      ->excludes(preset);
  bench_command.add_option("--moe", bench_options.moe, "H,I,experts,top-k[,activation]")
      ->excludes(preset);
  bench_command.add_option("--routing", bench_options.routing,
                           "uniform (default), zipf, one_expert, or shard: 7 of 8 slots are empty");
  bench_command.add_flag("--atomic-sum", bench_options.atomic_sum,
                         "Let MoE layers add into their output, in any order");
  bench_command.add_option("--format", bench_options.formats, "nvfp4 or mxfp4 (default: both)")
      ->delimiter(',');
  add_run_options(bench_command, bench_options.run, "1,16,256");

  QuantizeOptions quantize_options;
  CLI::App& quantize_command = *app.add_subcommand(
      "quantize", "Write a weight-only FP4 checkpoint from a 16-bit or FP8 one");
  quantize_command.add_option("in", quantize_options.in, "The model's folder")->required();
  quantize_command.add_option("out", quantize_options.out, "A new or empty folder")->required();
  quantize_command.add_option("--format", quantize_options.format, "nvfp4 (default) or mxfp4");
  quantize_command
      .add_option("--scales", quantize_options.scales,
                  "NVFP4's block scales: search (default) for the least error, or max")
      ->check(CLI::IsMember({"search", "max"}).description(""));
  quantize_command.add_option("--ignore", quantize_options.ignore, "Globs of modules to leave")
      ->delimiter(',')
      ->allow_extra_args(false);
  quantize_command.add_option("--only", quantize_options.only, "Globs of modules to quantize")
      ->delimiter(',')
      ->allow_extra_args(false);
  quantize_command.add_flag("--json", quantize_options.json, "Print JSON");

  TuneOptions tune_options;
  CLI::App& tune_command = *app.add_subcommand(
      "tune",
      "Verify and time every kernel on this GPU, admit the native ones, and save a profile");
  add_device(tune_command, tune_options.device);
  tune_command
      .add_option("--time-limit", tune_options.seconds, "Seconds for each kernel (default: 30)")
      ->check(CLI::Range(0.001, 86400.0).description(""));
  // add_flag() would set the optional to false when neither is given.
  tune_command.add_flag_function(
      "--layers,!--no-layers", [&](int64_t count) { tune_options.layers = count > 0; },
      "Also time four models' MoE layers (default: on a GPU)");
  tune_command.add_flag("--json", tune_options.json, "Print JSON");

  SupportOptions support_options;
  CLI::App& support_command = *app.add_subcommand(
      "support", "Show what runs for each GPU, format, precision and operation, and how we know");
  support_command.add_flag("--json", support_options.json, "Print JSON")
      ->excludes(
          support_command.add_flag("--markdown", support_options.markdown, "Print Markdown"));

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kSuccess : kBadInput;
  }
  if (plan_command) return plan(plan_options);
  if (quantize_command) return quantize(quantize_options);
  if (tune_command) return tune(tune_options);
  if (support_command) return support(support_options);
  return check_command ? check(check_path, check_options) : bench(bench_options);
}

}  // namespace
}  // namespace anyfp4::cli

int main(int argc, char** argv) {
  try {
    const int status = anyfp4::cli::run(argc, argv);
    // Buffering hides a full disk until now.
    if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return status;
    std::perror("anyfp4: can't write the output");
  } catch (const std::bad_alloc&) {
    std::fputs("anyfp4: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "anyfp4: %s\n", anyfp4::cli::printable(error.what()).c_str());
  }
  return anyfp4::cli::kBadInput;
}
