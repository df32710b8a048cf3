#include "quantize/quantize.h"

#include <csignal>

#include "checkpoint/names.h"
#include "commands.h"
#include "output.h"

namespace anyfp4::cli {
namespace {

using namespace core;  // NOLINT(google-build-using-namespace)

volatile std::sig_atomic_t interrupted = 0;

extern "C" void note_interruption(int /*signal*/) { interrupted = 1; }

void print_summary(const QuantizeSummary& summary, const QuantizeOptions& options) {
  std::map<std::pair<std::string, std::string>, int> alike;
  for (const auto& [module, reason] : summary.left) ++alike[{without_numbers(module), reason}];
  std::vector<Row> rows = {{"left as it is", "why", "count"}};
  for (const auto& [kind, count] : alike)
    rows.push_back({kind.first, kind.second, std::to_string(count)});
  if (!alike.empty()) print_table(rows, 2);
  fmt::print("\nWrote {}: {} matrices in {}, and {} of tensors instead of {}.\n",
             printable(options.out), summary.matrices, options.format,
             format_bytes(summary.bytes_after), format_bytes(summary.bytes_before));
}

}  // namespace

int quantize(const QuantizeOptions& options) {
  const Recipe recipe{parse<Format>("format", options.format),
                      options.scales == "max" ? Scales::kMax : Scales::kSearch, options.ignore,
                      options.only};
  // So that the partial output is removed. A file size limit then fails the write instead.
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    if (std::signal(signal, note_interruption) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
  std::signal(SIGXFSZ, SIG_IGN);

  std::optional<Progress> progress;
  const QuantizeSummary summary =
      quantize_model(options.in, options.out, recipe, [&](const std::string& tensor, size_t total) {
        require(interrupted == 0, "interrupted, so {} was not written", options.out);
        if (!progress) progress.emplace(total);
        progress->start(tensor);
      });
  progress.reset();
  if (!options.json) {
    print_summary(summary, options);
    return kSuccess;
  }
  fmt::print("{}\n", dump({{"format", options.format},
                           {"matrices", summary.matrices},
                           {"bytes_before", summary.bytes_before},
                           {"bytes_after", summary.bytes_after},
                           {"left", summary.left}},
                          2));
  return kSuccess;
}

}  // namespace anyfp4::cli
