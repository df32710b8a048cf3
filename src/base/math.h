// Integer helpers for host and device code.
#pragma once

#include <cstddef>
#include <cstdint>

// constexpr functions need no marker: nvcc runs with --expt-relaxed-constexpr.
#ifdef __CUDACC__
#define ANYFP4_HOST_DEVICE __host__ __device__
#else
#define ANYFP4_HOST_DEVICE
#endif

namespace anyfp4::core {

template <typename A, typename B>
constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename A, typename B>
constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace anyfp4::core
