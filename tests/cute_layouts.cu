#include <cute/tensor.hpp>
// The order matters: these headers need the one above.
#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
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

namespace umma = cute::UMMA;
constexpr auto kByRows = umma::Major::K;

template <typename T>
uint32_t plain_instruction() {
  return umma::make_instr_desc<T, T, float, 128, 64, kByRows, kByRows>().desc_;
}

template <typename T, typename Scale>
uint32_t scaled_instruction() {
  return umma::make_instr_desc_block_scaled<T, T, float, Scale, 128, 64, kByRows, kByRows>().desc_;
}

// CuTe counts bits.
template <typename Copy, typename Registers>
uint32_t cell_of(Registers registers, int thread, int index) {
  return typename cute::Copy_Traits<Copy>::ValID{}(registers(thread, 32 * index)) / 32;
}

}  // namespace

uint32_t cute_instruction(InputFormat input, Dtype dtype) {
  using E8M0 = cutlass::float_ue8m0_t;
  if (input == InputFormat::kNvfp4) return scaled_instruction<Fp4, cutlass::float_ue4m3_t>();
  if (input == InputFormat::kMxfp4) return scaled_instruction<Fp4, E8M0>();
  if (input == InputFormat::kMxfp8) return scaled_instruction<cutlass::float_e4m3_t, E8M0>();
  return dtype == Dtype::kBf16 ? plain_instruction<cutlass::bfloat16_t>()
                               : plain_instruction<cutlass::half_t>();
}

// On the host, CuTe takes every address in shared memory to be 0, and prints a warning.
uint64_t cute_input_descriptor() {
  using namespace cute;
  const auto rows = tile_to_shape(umma::Layout_K_SW128_Atom<uint8_t>{}, Shape<_64, _128>{});
  const auto step = make_tensor(make_smem_ptr(static_cast<uint8_t*>(nullptr)), rows);
  return umma::make_umma_desc<kByRows>(local_tile(step, Shape<_64, _32>{}, make_coord(_0{}, _0{})));
}

uint32_t cute_stored_cell(int thread, int index) {
  using Copy = cute::SM100_TMEM_STORE_16dp128b4x;
  return cell_of<Copy>(cute::Copy_Traits<Copy>::SrcLayout{}, thread, index);
}

uint32_t cute_loaded_cell(int thread, int index) {
  using Copy = cute::SM100_TMEM_LOAD_16dp256b2x;
  return cell_of<Copy>(cute::Copy_Traits<Copy>::DstLayout{}, thread, index);
}

uint32_t cute_scale_cell(int index, int warp) {
  using namespace cute;
  using Scales = umma::tmem_sf_frg<uint8_t, 16, 1, true>;
  const auto bytes = Scales::make(Shape<Shape<_128, Shape<_16, _4>>, _1, _1>{}).layout();
  return bytes(make_coord(make_coord(index, warp), 0), 0, 0) / 4;
}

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
