// The number formats, the packed layouts, and whether the reference can tell right from wrong.

#include <numeric>
#include <set>

#include "device_test.h"
#include "families/cpu/panel.h"

namespace anyfp4::core {
namespace {

TEST(Formats, E2M1) {
  constexpr std::array<float, 8> kValues = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (uint32_t code = 0; code < 8; ++code) {
    EXPECT_EQ(e2m1_value(code), kValues[code]);
    EXPECT_EQ(e2m1_value(code + 8), -kValues[code]);
  }
}

TEST(Formats, Scales) {
  for (const auto& [byte, value] : {std::pair{0x00, 0.0F},
                                    {0x01, 0x1p-9F},
                                    {0x07, 0x7p-9F},
                                    {0x08, 0x1p-6F},
                                    {0x38, 1},
                                    {0x3D, 1.625},
                                    {0x7E, 448}}) {
    EXPECT_EQ(scale_value(Format::kNvfp4, byte), value);
  }
  for (const auto& [byte, value] : {std::pair{0, 0x1p-127F}, {127, 1}, {254, 0x1p127F}}) {
    EXPECT_EQ(scale_value(Format::kMxfp4, byte), value);
  }
  for (uint32_t byte = 1; byte < 0x7F; ++byte) {
    EXPECT_EQ(stored_scale_value(ScaleCode::kE5M3, stored_scale(ScaleCode::kE5M3, byte, 0)),
              scale_value(Format::kNvfp4, byte));
  }
  EXPECT_EQ(stored_scale_value(ScaleCode::kE5M3, kE5M3Zero), 0);
}

TEST(Formats, SixteenBitFloatsRoundToNearestEven) {
  const auto check = [](auto value_of, auto bits_of, uint16_t infinity) {
    for (uint16_t bits = 0; bits < infinity - 1; ++bits) {
      const float low = value_of(bits);
      const float tie = low + (value_of(bits + 1) - low) / 2;
      ASSERT_EQ(bits_of(-low), bits | 0x8000);
      ASSERT_EQ(bits_of(std::nextafter(tie, 0.0F)), bits);
      ASSERT_EQ(bits_of(tie), bits + bits % 2);
      ASSERT_EQ(bits_of(std::nextafter(tie, INFINITY)), bits + 1);
    }
    EXPECT_EQ(bits_of(INFINITY), infinity);
    EXPECT_TRUE(std::isnan(value_of(bits_of(NAN))));
  };
  check(bf16_value, bf16_bits, 0x7F80);
  check(fp16_value, fp16_bits, 0x7C00);
  EXPECT_EQ(fp16_value(0x0001), 0x1p-24F);
  EXPECT_EQ(fp16_value(0x7BFF), 65504);
  EXPECT_EQ(fp16_bits(65520), 0x7C00);
}

// The GPU's layouts too: packing is the same code on the host.
template <typename L, int kBlock>
void expect_lossless_packing(const Weight& weight) {
  const auto [format, block, rows, columns] = weight.shape;
  const Geometry geometry = padded_geometry(L::kLayout, rows, columns, kBlock);
  std::vector<uint8_t> data(geometry.bytes());
  std::vector<float> row_scales(geometry.rows);
  const Matrix& matrix = weight.experts[0];
  const PackJob job{{.shape = weight.shape,
                     .global_scale = matrix.global_scale,
                     .packed = {.data = data.data(),
                                .row_scales = row_scales.data(),
                                .geometry = geometry,
                                .scale_code = scale_code(format, L::kLayout)}},
                    matrix.codes,
                    matrix.scales};
  for (int row = 0; row < rows; ++row) {
    write_row<L, kBlock>(job, row, shift_of(job.place, scan_row(job, row, 0, 1)), 0, 1);
  }
  for (int row = 0; row < rows; ++row) {
    std::vector<double> expected(geometry.columns);
    dequantize_row(weight, 0, row, expected);
    for (int k = 0; k < geometry.columns; ++k) {
      const uint8_t scale = data.at(L::scale_offset(geometry, row, k / kBlock));
      ASSERT_EQ(double{e2m1_value(L::code(data.data(), geometry, row, k))} *
                    stored_scale_value(job.place.packed.scale_code, scale) * row_scales[row],
                expected[k]);
    }
  }
}

TEST(Layouts, PackingChangesNoWeight) {
  Synthetic random;
  for (const Layout layout : {Layout::kTiled, Layout::kBlackwell, Layout::kPanel}) {
    visit_layout(layout, [&]<typename L>(L) {
      expect_lossless_packing<L, 16>(random.weight(sized(kFormats[0], 150, 208)));
      expect_lossless_packing<L, 32>(random.weight(sized(kFormats[1], 150, 224)));
      expect_lossless_packing<L, 32>(random.weight(sized(kFormats[2], 150, 224)));
    });
  }
}

TEST(Layouts, BlackwellScalesAreThePublishedPermutation) {
  // [rows / 128][4][32][columns / 4][4] transposed to [rows / 128][columns / 4][32][4][4].
  constexpr Geometry kGeometry{256, 128, 16};
  for (int offset = 0; offset < 256 * 8; ++offset) {
    const int row = offset / 1024 * 128 + offset / 4 % 4 * 32 + offset / 16 % 32;
    const int index = offset / 512 % 2 * 4 + offset % 4;
    ASSERT_EQ(BlackwellLayout::scale_offset(kGeometry, row, index),
              kGeometry.code_bytes() + offset);
  }
}

TEST(Reference, ItsToleranceCatchesSmallFaults) {
  Synthetic random;
  for (const LayerSpec& spec :
       {random.linear(sized(kFormats[0], 256, 4096)),
        random.moe(sized(kFormats[0], 768, 2048), 2, ActivationKind::kSwiglu)}) {
    const Inputs inputs = random_inputs(random, spec, 2, 2, Dtype::kBf16);
    const Expected expected = expected_output(spec, inputs, sample_tokens(2, 2));
    const auto wrong = [&](const LayerSpec& packed, const Inputs& given) {
      const Layer layer(packed, cpu_backend());
      const Trial trial(layer, given);
      layer.run(trial.call());
      return compare(expected, trial.output()).wrong;
    };
    EXPECT_EQ(wrong(spec, inputs), 0);
    Inputs a_block_dropped = inputs;
    std::fill_n(a_block_dropped.x.begin(), 16, 0);
    EXPECT_GT(wrong(spec, a_block_dropped), 100);
    LayerSpec two_percent_off = spec;
    for (Matrix& matrix : two_percent_off.parts.back().experts) matrix.global_scale *= 1.02F;
    EXPECT_GT(wrong(two_percent_off, inputs), 100);
  }
}

TEST(Cpu, EveryInstructionSetGivesTheReference) {
  Synthetic random;
  for (const WeightShape& format : kFormats) {
    const LayerSpec spec = random.linear(sized(format, 50, 288));
    const Layer layer(spec, cpu_backend());
    for (int64_t tokens = 1; tokens <= 7; ++tokens) {
      const Inputs inputs = random_inputs(random, spec, tokens, 1, Dtype::kFp32);
      const Expected expected = expected_output(spec, inputs, sample_tokens(tokens, tokens));
      const Packed& packed = layer.storage().first().packed;
      std::vector<const float*> x;
      for (int64_t token = 0; token < tokens; ++token) x.push_back(&inputs.x[token * 288]);
      for (const cpu::MultiplyStrip multiply : cpu::strip_kernels()) {
        std::vector<float> out(tokens * 50);
        std::vector<cpu::StripSums> sums(tokens);
        for (int row = 0; row < 50; ++row) {
          if (row % kStripRows == 0) multiply(packed, 0, row, 288, x, sums.data());
          for (int64_t token = 0; token < tokens; ++token) {
            out[token * 50 + row] = sums[token][row % kStripRows] * packed.row_scales[row];
          }
        }
        EXPECT_EQ(compare(expected, out).wrong, 0);
      }
    }
  }
}

}  // namespace
}  // namespace anyfp4::core
