#include "plan/registry.h"

#include <fmt/ranges.h>

#include "plan/family.h"

namespace anyfp4::core {
namespace {

std::vector<Kernel> list_kernels() {
  std::vector<Kernel> kernels;
  for (const auto& [family, launcher] : all_families()) {
    for (size_t row = 0; Kernel kernel : family->kernels()) {
      kernel.family = family;
      kernel.launcher = launcher;
      kernel.row = row++;
      kernels.push_back(kernel);
    }
  }
  std::stable_partition(kernels.begin(), kernels.end(),
                        [](const Kernel& kernel) { return !traits_of(kernel).last_resort; });
  for (size_t i = 0; i < kernels.size(); ++i) kernels[i].index = i;
  return kernels;
}

}  // namespace

const std::vector<Kernel>& all_kernels() {
  static const std::vector<Kernel> kernels = list_kernels();
  return kernels;
}

const Kernel& find_kernel(std::string_view name) {
  for (const Kernel& kernel : all_kernels()) {
    if (kernel.name == name) return kernel;
  }
  std::vector<const char*> names;
  for (const Kernel& kernel : all_kernels()) names.push_back(kernel.name);
  fail(ANYFP4_INVALID_ARGUMENT, "unknown kernel '{}': use one of {}", name, fmt::join(names, ", "));
}

}  // namespace anyfp4::core
