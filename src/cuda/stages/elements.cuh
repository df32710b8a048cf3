// Loads and stores of a few elements in global or shared memory.
#pragma once

#include <array>

#include "cuda/ptx/math.cuh"
#include "layer/steps.h"

namespace anyfp4::core {

using Quad = std::array<float, 4>;

__device__ inline Quad load_quad(const float* aligned) {
  const float4 v = *reinterpret_cast<const float4*>(aligned);
  return {v.x, v.y, v.z, v.w};
}

template <typename T>
__device__ inline Quad load_quad(const T* aligned) {
  const uint2 bits = *reinterpret_cast<const uint2*>(aligned);
  const auto* v = reinterpret_cast<const T*>(&bits);
  return {v[0], v[1], v[2], v[3]};
}

__device__ inline void store_quad(float* aligned, const Quad& v) {
  *reinterpret_cast<float4*>(aligned) = {v[0], v[1], v[2], v[3]};
}

template <typename T>
__device__ inline void store_quad(T* aligned, const Quad& v) {
  *reinterpret_cast<uint2*>(aligned) = {ptx::round_pair<T>(v[0], v[1]),
                                        ptx::round_pair<T>(v[2], v[3])};
}

// A caller's output may have any width, stride and alignment. `room` is what is left of a row.
template <typename T>
__device__ inline bool takes_quads(const T* out, int64_t stride, int room) {
  return room >= 4 && stride % 4 == 0 && reinterpret_cast<uintptr_t>(out) % 8 == 0;
}

template <typename T>
__device__ inline void store_singly(T* out, const Quad& v, int room) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < room) out[i] = static_cast<T>(v[i]);
  }
}

// `whole` is what takes_quads() said.
template <typename T>
__device__ inline void store_some(T* out, const Quad& v, bool whole, int room) {
  if (whole) {
    store_quad(out, v);
  } else {
    store_singly(out, v, room);
  }
}

}  // namespace anyfp4::core
