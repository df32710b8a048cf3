// Seeded random shapes, scales, routing and strides, through every kernel and precision.
// ANYFP4_RANDOM_CASES sets how many. Each case has its own seed, which a failure names.

#include <atomic>
#include <cstdlib>

#include "device_test.h"
#include "format/numbers.h"
#include "harness/timing.h"

namespace anyfp4::core {
namespace {

class Case {
 public:
  Case(int seed, const std::vector<Dtype>& dtypes) : engine_(seed), random_(seed) {
    const WeightShape& format = kFormats[seed / 2 % 3];
    const int64_t columns = format.block * up_to(160);
    const auto activation = static_cast<ActivationKind>(seed / 6 % 7);
    if (seed % 2 == 0) {
      spec = random_.linear(sized(format, up_to(1500), columns), one_in(2));
      if (one_in(4)) {
        spec.activates = true;
        spec.moe.activation = Activation::of(activation);
        if (spec.gated()) spec.parts.push_back(random_.weight(spec.parts[0].shape, 1, one_in(2)));
      } else if (one_in(2)) {
        spec.parts.push_back(random_.weight(sized(format, up_to(100), columns)));
      }
    } else {
      const WeightShape up = sized(format, format.block * up_to(12), columns);
      const int64_t experts = up_to(40);
      spec = random_.moe(up, experts, activation, one_in(2));
      spec.moe.weights_on_input = one_in(4);
      const int64_t blocks = up.rows / format.block;
      if (one_in(4))
        random_.add_shared(spec, format.block * up_to(3 * static_cast<double>(blocks)));
    }
    if (one_in(3)) vary_scales();
    draw_inputs(dtypes[engine_() % dtypes.size()]);
    x_stride = spec.inputs() + (one_in(2) ? 8 * up_to(9) : 0);
    out_stride = spec.outputs() + (one_in(2) ? up_to(70) : 0);
    spec.atomic_sum = spec.down && one_in(3);
  }

  LayerSpec spec;
  Inputs inputs;
  int64_t x_stride = 0;
  int64_t out_stride = 0;

 private:
  bool one_in(int count) { return engine_() % count == 0; }

  // Even over the logarithm, so that small sizes come up as often as large ones.
  int64_t up_to(double most) {
    return std::llround(std::exp(std::uniform_real_distribution(0.0, std::log(most))(engine_)));
  }

  // Block scales over 2^8 instead of 2^4, and global scales that differ between parts and experts.
  void vary_scales() {
    for (Weight& part : spec.parts) {
      const bool nvfp4 = part.shape.format == Format::kNvfp4;
      for (Matrix& matrix : part.experts) {
        std::vector<uint8_t> scales(part.shape.rows * matrix.scales.row_stride);
        for (uint8_t& scale : scales) scale = nvfp4 ? 8 + engine_() % 64 : 121 + engine_() % 8;
        matrix.scales.data = random_.keep(std::move(scales));
        matrix.global_scale /= static_cast<float>(up_to(8));
      }
    }
  }

  void draw_inputs(Dtype dtype) {
    const int64_t experts = spec.down ? std::ssize(spec.down->experts) : 1;
    const int64_t top_k = std::min(up_to(8), experts);
    const auto spread = static_cast<Spread>(one_in(2) ? 0 : engine_() % 4);
    // The few cases that are largest in every direction would take most of the reference's time.
    const int64_t products = top_k * spec.inputs() * fused_shape(spec.parts).rows;
    const int64_t tokens = std::min(up_to(400), std::max<int64_t>(40'000'000 / products, 20));
    inputs = random_inputs(random_, spec, tokens, top_k, dtype, spread);
    if (one_in(2)) inputs.ids_dtype = Dtype::kInt64;
    if (!spec.shared.empty() && one_in(2)) inputs.shared_weights = random_.gaussian(tokens);
    if (!one_in(3)) return;
    for (int64_t& id : inputs.ids) id = one_in(4) ? -1 : id;
  }

  std::mt19937 engine_;
  Synthetic random_;
};

TEST_P(DeviceTest, RandomLayers) {
  const auto check = [](int seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    const Case own(seed, dtypes());
    const int64_t tokens = own.inputs.tokens;
    const int64_t inputs = own.spec.inputs();
    const Dtype dtype = own.inputs.dtype;
    // NaNs lie between the rows of x, and must still lie between those of the output.
    std::vector<float> wide_x(tokens * own.x_stride, NAN);
    for (int64_t row = 0; row < tokens; ++row) {
      std::copy_n(&own.inputs.x[row * inputs], inputs, &wide_x[row * own.x_stride]);
    }
    const Memory x = upload(backend(), wide_x, dtype);
    std::vector<uint8_t> bytes(tokens * own.out_stride * bytes_of(dtype));
    const Memory out = backend().allocate(bytes.size());
    Reference reference(own.spec, own.inputs);

    for_each_kernel(own.spec, own.inputs, [&](const Layer& layer, const Trial& trial) {
      Call call = trial.call();
      call.x = x.get();
      call.x_stride = own.x_stride;
      call.out = out.get();
      call.out_stride = own.out_stride;
      backend().fill(out.get(), 0xFF, bytes.size());
      layer.run(call);
      synchronize(backend());
      backend().copy(bytes.data(), out.get(), bytes.size());
      std::vector<float> actual;
      for (int64_t i = 0; i < tokens * own.out_stride; ++i) {
        const float value = load_float(bytes.data(), dtype, i);
        if (i % own.out_stride < layer.outputs()) {
          actual.push_back(value);
        } else {
          ASSERT_TRUE(std::isnan(value)) << "element " << i << " was written";
        }
      }
      const Comparison result = compare(reference.at(layer.plan(call).arithmetic), actual);
      EXPECT_EQ(result.wrong, 0) << result.worst_element;
    });
  };

  const char* asked = std::getenv("ANYFP4_RANDOM_CASES");  // NOLINT(concurrency-mt-unsafe)
  const int cases = asked != nullptr ? std::stoi(asked) : 72;
  std::atomic<int> next = 0;
  const auto take_cases = [&] {
    for (int seed = next++; seed < cases && !HasFailure(); seed = next++) {
      EXPECT_NO_THROW(check(seed)) << "seed " << seed;
    }
  };
  // The host's share is most of a GPU's case. The CPU's kernel needs the threads itself.
#pragma omp parallel if (on_gpu())
  take_cases();
}

}  // namespace
}  // namespace anyfp4::core
