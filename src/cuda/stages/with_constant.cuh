#pragma once

namespace anyfp4::core {

// Calls visit.operator()<n>() with the least of kLeast, kLeast + kStep, ... kMost that isn't under
// `value`. A loop needs that for its width, since registers can't be indexed at run time.
template <int kLeast, int kMost, int kStep, typename Visitor>
__device__ __forceinline__ void with_constant(int value, Visitor visit) {
  constexpr int kMiddle = (kLeast + kMost) / 2 / kStep * kStep;
  if constexpr (kLeast == kMost) {
    visit.template operator()<kMost>();
  } else if (value <= kMiddle) {
    with_constant<kLeast, kMiddle, kStep>(value, visit);
  } else {
    with_constant<kMiddle + kStep, kMost, kStep>(value, visit);
  }
}

}  // namespace anyfp4::core
