// What we hand to tcgen05, against CuTe on the CPU.

#include "cuda/tensor_core.h"

#include <gtest/gtest.h>

#include "cute_layouts.h"

namespace anyfp4::core::tensor_core {
namespace {

TEST(TensorCore, DescriptorsAreCuTes) {
  for (const InputFormat input :
       {InputFormat::k16Bit, InputFormat::kMxfp8, InputFormat::kNvfp4, InputFormat::kMxfp4}) {
    for (const Dtype dtype : {Dtype::kBf16, Dtype::kFp16}) {
      EXPECT_EQ(instruction_for(input, dtype, 64), cute_instruction(input, dtype));
      for (int tokens = 16; tokens <= 256; tokens += 16) {
        EXPECT_EQ(tokens_of(instruction_for(input, dtype, tokens)), tokens);
      }
    }
  }
  testing::internal::CaptureStdout();
  const uint64_t expected = cute_input_descriptor();
  testing::internal::GetCapturedStdout();
  EXPECT_EQ(describe_input(0), expected);
}

TEST(TensorCore, RegistersMeetTheCellsThatCuTeNames) {
  for (int thread = 0; thread < 32; ++thread) {
    for (int index = 0; index < 8; ++index) {
      EXPECT_EQ(stored_cell(thread, index), cute_stored_cell(thread, index));
      EXPECT_EQ(loaded_cell(thread, index), cute_loaded_cell(thread, index));
    }
  }
}

TEST(TensorCore, EachWarpHasAllScalesWhereCuTePutsThem) {
  for (int warp = 0; warp < 4; ++warp) {
    for (int index = 0; index < kLanes; ++index) {
      EXPECT_EQ(scale_cell(index, warp), cute_scale_cell(index, warp));
    }
  }
}

// The weights are 1, 1.5, 2, 3 and 4 in the first five words, and each element of x is 2.
TEST(TensorCore, TheTwinScalesEachBlockByItsOwnByte) {
  Operand a{.words = {0x22222222, 0x33333333, 0x44444444, 0x55555555, 0x66666666}};
  Operand b{};
  b.words.fill(0x44444444);
  const auto value = [](uint32_t word, int i) { return e2m1_value(word >> 4 * i & 15); };
  a.scales = 0x38484038;  // 1, 2, 4, 1
  b.scales = 0x38303838;  // 1, 1, 0.5, 1
  EXPECT_EQ(twin_dot<InputFormat::kNvfp4>(7, a, b, value), 7 + 16 * (2.5 + 2 * 5 + 2 * 4));
  a.scales = 0xFFFF807F;  // 1, 2, and two bytes that the MMA doesn't read
  b.scales = 0xFFFF817E;  // 0.5, 4
  EXPECT_EQ(twin_dot<InputFormat::kMxfp4>(7, a, b, value), 7 + 16 * (0.5 * 7.5 + 8 * 4));
  b.scales = 0xFF7E;
  EXPECT_TRUE(std::isnan(twin_dot<InputFormat::kMxfp4>(7, a, b, value)));
}

}  // namespace
}  // namespace anyfp4::core::tensor_core
