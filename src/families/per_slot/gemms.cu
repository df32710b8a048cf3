#include "families/per_slot/gemms.cuh"

namespace anyfp4::core::per_slot {
namespace {

template <typename T, typename L>
Entries entries_of(int block) {
  return {reinterpret_cast<const void*>(block == 16 ? up<T, L, 16> : up<T, L, 32>),
          reinterpret_cast<const void*>(block == 16 ? down<T, L, 16> : down<T, L, 32>)};
}

template <typename T>
Entries entries_of(const Packed& weights) {
  return weights.layout == Layout::kTiled ? entries_of<T, TiledLayout>(weights.geometry.block)
                                          : entries_of<T, BlackwellLayout>(weights.geometry.block);
}

}  // namespace

Entries entries(const Packed& weights, Dtype dtype) {
  return dtype == Dtype::kBf16 ? entries_of<Bf16>(weights) : entries_of<Fp16>(weights);
}

}  // namespace anyfp4::core::per_slot
