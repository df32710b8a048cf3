// What one rank holds of a whole model, and reads of it for each token.
#pragma once

#include <string>

#include "base/json.h"
#include "checkpoint/config.h"
#include "plan/device.h"

namespace anyfp4::core {

// Whole experts are dealt among `expert` ranks, and all else is sliced among `tensor`. Ranks beyond
// the first count slice their experts too, and those beyond the second repeat the other layers.
struct Ranks {
  int64_t tensor = 1;
  int64_t expert = 1;

  int64_t count() const { return std::max(tensor, expert); }
  int64_t expert_slices() const { return count() / expert; }
};

class Footprint {
 public:
  Footprint(const Config& config, Ranks ranks);

  // This rank's share of an FP4 layer.
  void add_fp4(const std::string& layer, int64_t bytes);

  // All of a tensor, or of a layer that isn't FP4. Only matrices are sliced.
  void add_other(const std::string& module, int64_t bytes, bool matrix);

  // Weights, and whether they fit. `counts_all` is false if some weren't added.
  Report report(const Device& device, int64_t workspace_bytes, bool counts_all) const;

 private:
  void count_reads(const std::string& module, double bytes);

  const Config* config_;
  Ranks ranks_;
  int64_t layers_;
  double active_share_;
  double fp4_bytes_ = 0;
  double other_bytes_ = 0;
  double read_bytes_ = 0;
  double embedding_bytes_ = 0;  // of the largest
  bool has_head_ = false;
};

}  // namespace anyfp4::core
