// Instantiates a kernel for each row of a family's table.
#pragma once

#include <array>
#include <utility>

#include "cuda/ptx/math.cuh"
#include "format/types.h"

namespace anyfp4::core {

// Kernels::at<T, row>() is the kernel for a row and a type of activations, or nullptr.
template <typename Kernels, size_t kRows>
const void* entry_of(size_t row, Dtype dtype) {
  const auto list = []<typename T, size_t... kIndices>(T*, std::index_sequence<kIndices...>) {
    return std::array{reinterpret_cast<const void*>(Kernels::template at<T, kIndices>())...};
  };
  static const auto bf16 = list(static_cast<Bf16*>(nullptr), std::make_index_sequence<kRows>());
  static const auto fp16 = list(static_cast<Fp16*>(nullptr), std::make_index_sequence<kRows>());
  return (dtype == Dtype::kBf16 ? bf16 : fp16)[row];
}

}  // namespace anyfp4::core
