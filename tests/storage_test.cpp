// Packing loses nothing, and an expert's rows of the storage are all of it.

#include <gmock/gmock.h>

#include <random>

#include "anyfp4/anyfp4.hpp"
#include "device_test.h"
#include "format/names.h"

namespace anyfp4::core {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using Buffer = std::vector<uint8_t>;

// Every legal scale, with codes that are random, zeros of one sign or zeros of both. Rows take
// turns at narrow and at wide spans.
struct Awkward {
  Awkward(const WeightShape& shape, int64_t experts, uint64_t seed) : weight{.shape = shape} {
    std::mt19937_64 random(seed);
    const uint64_t legal = shape.format == Format::kNvfp4 ? 0x7F : 0xFF;
    const int64_t blocks = shape.columns / shape.block;
    for (int64_t row = 0; row < experts * shape.rows; ++row) {
      const uint64_t lowest = random() % legal;
      for (int64_t block = 0; block < blocks; ++block) {
        const uint64_t kind = random() % 8;
        const uint64_t range = row % 2 == 0 || kind < 4 ? legal : 12;
        scales.push_back(kind == 4 ? 0 : (lowest + random() % range) % legal);
        for (int i = 0; i < shape.block / 2; ++i) {
          // The fourth kind has mixed signs only in its first eight codes.
          const uint64_t any = random();
          const std::array<uint64_t, 4> zeros = {0, 0x88, any & 0x88, i < 4 ? any & 0x88 : 0};
          codes.push_back(kind < zeros.size() ? zeros.at(kind) : any);
        }
      }
    }
    weight.high_nibble_first = seed % 2 == 1;
    for (int64_t expert = 0; expert < experts; ++expert) {
      weight.experts.push_back(
          {.codes = {&codes[expert * shape.rows * shape.columns / 2], shape.columns / 2},
           .scales = {&scales[expert * shape.rows * blocks], blocks},
           .global_scale = std::array{1.0F, 0x1.345p-7F, 0x1.8p-140F, 0x1p120F}.at(random() % 4)});
    }
  }

  Buffer codes;
  Buffer scales;
  Weight weight;
};

void expect_unpacked(const Layer& layer, size_t part, const Awkward& source) {
  Buffer codes(source.codes.size());
  Buffer scales(source.scales.size());
  std::vector<float> global_scale(source.weight.experts.size());
  layer.storage().unpack(part, {codes.data(), scales.data(), global_scale.data()});
  EXPECT_TRUE(codes == source.codes);
  EXPECT_TRUE(scales == source.scales);
  for (size_t expert = 0; expert < global_scale.size(); ++expert) {
    EXPECT_EQ(global_scale[expert], source.weight.experts[expert].global_scale);
  }
}

// The GPU's layouts too: the code is the same on the host.
template <typename L, int kBlock>
void expect_round_trip(const Awkward& source) {
  const Weight& weight = source.weight;
  const auto [format, block, rows, columns] = weight.shape;
  const Geometry geometry = padded_geometry(L::kLayout, rows, columns, kBlock);
  Buffer data(geometry.bytes());
  std::vector<float> row_scales(geometry.rows);
  const MatrixPlace place{weight.shape,
                          weight.high_nibble_first,
                          weight.experts[0].global_scale,
                          {.data = data.data(),
                           .row_scales = row_scales.data(),
                           .geometry = geometry,
                           .scale_code = scale_code(format, L::kLayout)}};
  const PackJob job{place, weight.experts[0].codes, weight.experts[0].scales};
  Buffer codes(source.codes.size());
  Buffer scales(source.scales.size());
  for (int row = 0; row < rows; ++row) {
    write_row<L, kBlock>(job, row, shift_of(place, scan_row(job, row, 0, 1)), 0, 1);
    read_row<L, kBlock>({place, codes.data(), scales.data()}, row, 0, 1);
  }
  EXPECT_TRUE(codes == source.codes && scales == source.scales) << name_of(L::kLayout);
}

TEST(Storage, EveryLayoutGivesBackEveryBit) {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    for (const Layout layout : {Layout::kTiled, Layout::kBlackwell, Layout::kPanel}) {
      visit_layout(layout, [&]<typename L>(L) {
        expect_round_trip<L, 16>({sized(kFormats[0], 301, 208), 1, seed});
        expect_round_trip<L, 32>({sized(kFormats[1], 301, 224), 1, seed});
        expect_round_trip<L, 32>({sized(kFormats[2], 301, 224), 1, seed});
      });
    }
  }
}

TEST(Storage, AZeroBlockKeepsItsScaleAndItsSigns) {
  for (uint32_t scale = 0; scale < 255; ++scale) {
    for (uint32_t signs = 0; signs < 3 * 256; ++signs) {
      const uint32_t rest = std::array{0U, 0x88888888U, 0x80U}.at(signs / 256);
      Chunk given{0, rest, rest, rest};
      for (int i = 0; i < 8; ++i) given[0] |= (signs >> i & 1) << (4 * i + 3);
      Chunk codes = given;
      const uint32_t stored = ZeroBlock::hide(scale, codes);
      ASSERT_TRUE(stored < 255 && are_zeros<4>(codes.data()));
      // Zeros of one sign cost nothing, whatever their scale.
      ASSERT_TRUE(given[0] != rest || rest == 0x80 || stored == 127);
      ASSERT_EQ(ZeroBlock::reveal(stored, codes), scale);
      ASSERT_EQ(codes, given);
    }
  }
}

TEST_P(DeviceTest, SmallLayersUnpackBitForBit) {
  for (const Layout layout : layouts()) {
    for (uint64_t seed = 0; const WeightShape& format : kFormats) {
      const Awkward gate(sized(format, 3 * format.block, 5 * format.block), 3, ++seed);
      const Awkward up(gate.weight.shape, 3, ++seed);
      const Awkward down(sized(format, 5 * format.block, 3 * format.block), 3, ++seed);
      const Layer moe({{gate.weight, up.weight}, down.weight}, backend(), layout);
      expect_unpacked(moe, 0, gate);
      expect_unpacked(moe, 1, up);
      expect_unpacked(moe, 2, down);

      const Awkward first(sized(format, 1, format.block), 1, ++seed);
      const Awkward second(sized(format, 131, format.block), 1, ++seed);
      const Layer linear({{first.weight, second.weight}}, backend(), layout);
      expect_unpacked(linear, 0, first);
      expect_unpacked(linear, 1, second);
    }
  }
}

// On a GPU each of these takes several turns of the staging buffer.
TEST_P(DeviceTest, LargeStridedMatricesUnpackBitForBit) {
  const WeightShape shape = sized(kFormats[0], 2064, 4112);
  const Awkward source(shape, 1, 0);
  Weight transposed = source.weight;
  Weight spaced = source.weight;
  for (const auto& [part, columns] :
       {std::pair{&Matrix::codes, shape.columns / 2}, {&Matrix::scales, shape.columns / 16}}) {
    uint8_t* by_column = random().keep(Buffer(shape.rows * columns));
    uint8_t* by_row = random().keep(Buffer(shape.rows * (columns + 3)));
    for (int64_t row = 0; row < shape.rows; ++row) {
      for (int64_t k = 0; k < columns; ++k) {
        by_column[k * shape.rows + row] = by_row[row * (columns + 3) + k] =
            (source.weight.experts[0].*part).at(row, k);
      }
    }
    transposed.experts[0].*part = {by_column, 1, shape.rows};
    spaced.experts[0].*part = {by_row, columns + 3};
  }
  const Awkward down(sized(kFormats[0], shape.columns, shape.rows), 1, 1);
  const Layer layer({{transposed, spaced}, down.weight}, backend());
  expect_unpacked(layer, 0, source);
  expect_unpacked(layer, 1, source);
  expect_unpacked(layer, 2, down);
}

void exchange(const Layer& a, int64_t row_of_a, const Layer& b, int64_t row_of_b) {
  for (size_t i = 0; i < a.storage().arrays().size(); ++i) {
    const size_t bytes = a.storage().arrays()[i].row_bytes;
    uint8_t* first = a.storage().arrays()[i].memory.get() + row_of_a * bytes;
    uint8_t* second = b.storage().arrays()[i].memory.get() + row_of_b * bytes;
    Buffer held(bytes);
    a.backend().copy(held.data(), first, bytes);
    a.backend().copy(first, second, bytes);
    a.backend().copy(second, held.data(), bytes);
  }
}

TEST_P(DeviceTest, ExchangingRowsExchangesExperts) {
  for (const Layout layout : layouts()) {
    const auto make = [&] {
      LayerSpec spec = random().moe(sized(kFormats[2], 96, 160), 3, ActivationKind::kGptOss, true);
      for (Matrix& down : spec.down->experts) down.pre_quant_scale = random().gaussian(96);
      spec.precision = Precision::kA8;
      return spec;
    };
    LayerSpec narrow = make();
    LayerSpec wide = make();
    // Neither FP8 nor FP16 holds this expert, and it has the largest static scale.
    Matrix& odd = wide.down->experts[2];
    Buffer scales(odd.scales.data, odd.scales.data + 160 * 3);
    scales[0] = 90;
    odd.scales.data = scales.data();
    odd.input_scale_fp8 = 0.01F;

    const Layer a(narrow, backend(), layout);
    const Layer b(wide, backend(), layout);
    exchange(a, 0, b, 2);
    for (size_t i = 0; i < 2; ++i) std::swap(narrow.parts[i].experts[0], wide.parts[i].experts[2]);
    std::swap(narrow.down->experts[0], wide.down->experts[2]);
    for (const auto& [exchanged, spec] :
         {std::pair{a.rebound({}), narrow}, {b.rebound({}), wide}}) {
      const Layer fresh(spec, backend(), layout);
      EXPECT_EQ(exchanged.storage().scale_span(), fresh.storage().scale_span());
      EXPECT_EQ(exchanged.storage().down().static_fp8_scale,
                fresh.storage().down().static_fp8_scale);
      for (const Dtype dtype : dtypes()) {
        const Inputs inputs = random_inputs(random(), spec, 300, 2, dtype);
        EXPECT_EQ(run(exchanged, Trial(exchanged, inputs)), run(fresh, Trial(fresh, inputs)));
      }
    }
  }
}

TEST_P(DeviceTest, ExpertsThatCannotShareALayerAreRefused) {
  const auto with_input_scale = [&](float scale) {
    LayerSpec spec = tagged(2);
    for (Matrix& up : spec.parts[0].experts) up.pre_quant_scale.assign(32, scale);
    return Layer(spec, backend());
  };
  const Layer layer = with_input_scale(1);
  exchange(layer, 1, with_input_scale(2), 0);
  EXPECT_THAT([&] { layer.rebound({}); }, ThrowsMessage<Error>(HasSubstr("must be the same")));

  // Its arrays have the same sizes, but one is a bias.
  LayerSpec biased = tagged(2);
  biased.parts[0].experts[0].bias.assign(32, 1);
  exchange(layer, 1, Layer(biased, backend()), 0);
  EXPECT_THAT([&] { layer.rebound({}); }, ThrowsMessage<Error>(HasSubstr("row 1 of the storage")));
}

// Through the C API.
class CallersMemory : public DeviceTest {
 protected:
  anyfp4::Layer make(const LayerOptions& options) const {
    anyfp4::Weight weight;
    weight.format = "nvfp4";
    weight.rows = 24;
    weight.columns = 48;
    weight.codes = source_.codes.data();
    weight.scales = source_.scales.data();
    return anyfp4::Layer::linear({weight}, options);
  }

  LayerOptions allocating(anyfp4_allocator allocate) {
    LayerOptions options;
    options.device = GetParam();
    options.allocate = allocate;
    options.allocate_context = &arrays_;
    return options;
  }

  void expect_source(const anyfp4::Layer& layer) const {
    Buffer codes(source_.codes.size());
    Buffer scales(source_.scales.size());
    anyfp4::WeightArrays arrays;
    arrays.codes = codes.data();
    arrays.scales = scales.data();
    layer.unpack(0, arrays);
    EXPECT_TRUE(codes == source_.codes && scales == source_.scales);
  }

  static void* allocate(void* context, const char* device, int64_t rows, size_t row_bytes) {
    auto* arrays = static_cast<std::vector<Memory>*>(context);
    return arrays->emplace_back(find_backend(device).allocate(rows * row_bytes + 64)).get();
  }

  std::vector<Memory>& arrays() { return arrays_; }

 private:
  Awkward source_{sized(kFormats[0], 24, 48), 1, 0};
  std::vector<Memory> arrays_;
};

INSTANTIATE_TEST_SUITE_P(On, CallersMemory, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

TEST_P(CallersMemory, HoldsAllOfALayerAndCanMove) {
  const anyfp4::Layer layer = make(allocating(allocate));
  ASSERT_EQ(layer.info().storage_count, arrays().size());
  std::vector<Memory> copies;
  std::vector<void*> moved;
  size_t total = 0;
  for (size_t i = 0; i < arrays().size(); ++i) {
    const anyfp4::Storage own = layer.storage(i);
    EXPECT_EQ(own.data, arrays()[i].get());
    moved.push_back(copies.emplace_back(backend().allocate(own.row_bytes)).get());
    backend().copy(moved[i], own.data, own.row_bytes);
    backend().fill(own.data, 0, own.row_bytes);
    total += own.rows * own.row_bytes;
  }
  EXPECT_EQ(total, layer.info().packed_bytes);
  expect_source(layer.rebound(moved));
  EXPECT_THAT([&] { layer.rebound(); }, ThrowsMessage<anyfp4::Error>(HasSubstr("wasn't packed")));
  moved.pop_back();
  EXPECT_THAT([&] { layer.rebound(moved); }, ThrowsMessage<anyfp4::Error>(HasSubstr("3 arrays")));
  EXPECT_THAT([&] { layer.storage(3); }, ThrowsMessage<anyfp4::Error>(HasSubstr("index is 3")));
  EXPECT_THAT([&] { layer.weight_info(1); }, ThrowsMessage<anyfp4::Error>(HasSubstr("1 weights")));
}

TEST_P(CallersMemory, IsRefusedIfItIsMissingOrMisaligned) {
  const anyfp4_allocator none = [](void*, const char*, int64_t, size_t) -> void* {
    return nullptr;
  };
  EXPECT_THAT([&] { make(allocating(none)); }, testing::Throws<anyfp4::Error>(testing::Property(
                                                   &anyfp4::Error::status, ANYFP4_OUT_OF_MEMORY)));
  const anyfp4_allocator odd = [](void* context, const char* device, int64_t rows, size_t bytes) {
    return static_cast<void*>(static_cast<uint8_t*>(allocate(context, device, rows, bytes)) + 16);
  };
  EXPECT_THAT([&] { make(allocating(odd)); },
              ThrowsMessage<anyfp4::Error>(HasSubstr("a multiple of 64 bytes")));
}

TEST_P(CallersMemory, IsNotNeededToRebind) {
  const anyfp4::Layer rebound = make(allocating(nullptr)).rebound();
  expect_source(rebound);
}

}  // namespace
}  // namespace anyfp4::core
