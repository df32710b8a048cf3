// Every kernel of every family.
#pragma once

#include <string_view>
#include <vector>

#include "plan/kernel.h"

namespace anyfp4::core {

struct Listing {
  const Family* family;
  const Launcher* launcher;  // null if this build has no code for the family
};

// The build writes this function, from the list in families/CMakeLists.txt.
const std::vector<Listing>& all_families();

// In that order, which breaks ties, but with the last resorts last.
const std::vector<Kernel>& all_kernels();

// Throws, with all the names, if there is none of this one.
const Kernel& find_kernel(std::string_view name);

}  // namespace anyfp4::core
