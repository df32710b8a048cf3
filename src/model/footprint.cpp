#include "model/footprint.h"

#include <unistd.h>

#include <cmath>

#include "checkpoint/names.h"

namespace anyfp4::core {
namespace {

// The rest is for the driver, activations and some KV cache.
constexpr double kUsableShare = 0.9;

bool is_routed(const std::string& module) {
  return module.ends_with(".experts") || module.find(".experts.") != std::string::npos;
}

// Of the routed experts, for one token. A config needn't tell if they aren't FP4.
double active_share(const Config& config) {
  try {
    return config.experts() > 0
               ? static_cast<double>(config.top_k()) / static_cast<double>(config.experts())
               : 1;
  } catch (const Error&) {
    return 1;
  }
}

int64_t memory_of(const Device& device) {
  return device.is_gpu() ? device.memory_bytes : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

}  // namespace

Footprint::Footprint(const Config& config, Ranks ranks)
    : config_(&config),
      ranks_(ranks),
      layers_(config.size_or({"num_hidden_layers"}, 0)),
      active_share_(active_share(config)) {}

void Footprint::add_fp4(const std::string& layer, int64_t bytes) {
  fp4_bytes_ += static_cast<double>(bytes);
  count_reads(layer, static_cast<double>(bytes));
}

void Footprint::add_other(const std::string& module, int64_t bytes, bool matrix) {
  const int64_t sharers = is_routed(module) ? ranks_.count() : matrix ? ranks_.tensor : 1;
  const double share = static_cast<double>(bytes) / static_cast<double>(sharers);
  other_bytes_ += share;
  count_reads(module, share);
}

void Footprint::count_reads(const std::string& module, double bytes) {
  if (is_beside_language_model(module, layers_)) return;
  has_head_ |= module.ends_with("head");
  if (is_embedding(module)) {
    embedding_bytes_ = std::max(embedding_bytes_, bytes);
  } else {
    read_bytes_ += is_routed(module) ? bytes * active_share_ : bytes;
  }
}

Report Footprint::report(const Device& device, int64_t workspace_bytes, bool counts_all) const {
  const double total = fp4_bytes_ + other_bytes_ + static_cast<double>(workspace_bytes);
  if (total > 0x1p62) refuse(config_->path(), "the model is too large");
  const auto available = static_cast<double>(memory_of(device));
  const char* verdict = "fits";
  if (available == 0 || (!counts_all && total <= available)) {
    verdict = "unknown";
  } else if (total > kUsableShare * available) {
    verdict = total > available ? "too large" : "tight";
  }
  // With no head of its own, a model multiplies by its embedding.
  const double read = read_bytes_ + (has_head_ ? 0 : embedding_bytes_);
  return {{"fp4_bytes", std::llround(fp4_bytes_)},
          {"other_bytes", std::llround(other_bytes_)},
          {"total_bytes", std::llround(total)},
          {"device_bytes", memory_of(device)},
          {"counts_all", counts_all},
          {"verdict", verdict},
          {"read_per_token", std::llround(read)},
          {"most_tokens_per_second",
           device.is_gpu() && read > 0 ? Report(device.bytes_per_us * 1e6 / read) : Report()}};
}

}  // namespace anyfp4::core
