// Instantiates kernels for the rows of the registry.
#pragma once

#include <utility>

#include "cuda/images.h"
#include "cuda/ptx/math.cuh"

namespace anyfp4::core {

// Kernels::at<T, index>() is the entry point for a row, or null.
template <typename Kernels>
const GemmEntries& entries_of(Dtype dtype) {
  const auto list = []<typename T, size_t... kIndices>(T*, std::index_sequence<kIndices...>) {
    return GemmEntries{Kernels::template at<T, kIndices>()...};
  };
  constexpr auto kAll = std::make_index_sequence<kKernels.size()>();
  static const GemmEntries bf16 = list(static_cast<Bf16*>(nullptr), kAll);
  static const GemmEntries fp16 = list(static_cast<Fp16*>(nullptr), kAll);
  return dtype == Dtype::kBf16 ? bf16 : fp16;
}

}  // namespace anyfp4::core
