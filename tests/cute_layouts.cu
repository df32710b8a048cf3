#include <cute/tensor.hpp>
// The order matters: this header needs the one above.
#include <cute/atom/mma_traits_sm120.hpp>

#include "cute_layouts.h"
#include "families/sm100/groups.cuh"

namespace anyfp4::core {
namespace {

namespace mma = cute::SM120::BLOCKSCALED;
using Fp4 = cutlass::float_e2m1_t;

template <InputFormat kInput>
using Traits = cute::MMA_Traits<std::conditional_t<
    kInput == InputFormat::kMxfp8,
    mma::SM120_16x8x32_TN_VS<Fp4, cutlass::float_e4m3_t, float, cutlass::float_ue8m0_t, 32>,
    std::conditional_t<kInput == InputFormat::kNvfp4,
                       mma::SM120_16x8x64_TN_VS<Fp4, Fp4, float, cutlass::float_ue4m3_t, 16>,
                       mma::SM120_16x8x64_TN_VS<Fp4, Fp4, float, cutlass::float_ue8m0_t, 32>>>>;

}  // namespace

int cute_element(InputFormat input, MmaOperand operand, int lane, int index) {
  return visit_block_scaled(input, [&]<InputFormat kInput>() -> int {
    if (operand == MmaOperand::kA) return typename Traits<kInput>::ALayout{}(lane, index);
    if (operand == MmaOperand::kB) return typename Traits<kInput>::BLayout{}(lane, index);
    if (operand == MmaOperand::kSums) return typename Traits<kInput>::CLayout{}(lane, index);
    if (operand == MmaOperand::kAScales) return typename Traits<kInput>::SFALayout{}(lane, index);
    return typename Traits<kInput>::SFBLayout{}(lane, index);
  });
}

int cute_scale_offset(InputFormat input, int rows, int columns, int row, int column) {
  return visit_block_scaled(input, [&]<InputFormat kInput>() -> int {
    using Config = typename sm100::Groups<kInput>::ScaleConfig;
    return Config::tile_atom_to_shape_SFA(sm100::GroupShape{rows, 1, columns})(row, column, 0);
  });
}

}  // namespace anyfp4::core
