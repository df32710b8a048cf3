// What `anyfp4 tune` found out about each kernel on one device.
#pragma once

#include <string>
#include <vector>

#include "plan/registry.h"

namespace anyfp4::core {

enum class Verdict { kUntested, kPassed, kDropped };

struct Timing {
  int64_t tokens = 0;
  double tokens_per_expert = 0;  // of those that have any; a linear layer is one expert
  double flops = 0;
  double us = 0;
  double estimated_us = 0;  // without a profile
};

struct KernelRecord {
  Verdict verdict = Verdict::kUntested;
  std::string reason;           // for which it was dropped
  std::vector<Timing> timings;  // by rising tokens_per_expert
};

class Tuning {
 public:
  KernelRecord& operator[](const Kernel& kernel) { return records_[kernel.index]; }
  const KernelRecord& operator[](const Kernel& kernel) const { return records_[kernel.index]; }

 private:
  std::vector<KernelRecord> records_{all_kernels().size()};
};

// What to multiply the kernel's estimate by.
double correction(const KernelRecord& record, double tokens_per_expert);

}  // namespace anyfp4::core
