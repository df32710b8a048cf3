// An MLP's activation function, as the kernels compute it. The reference spells each one out
// separately.
#pragma once

#include <cmath>
#include <numbers>

#include "base/math.h"

namespace anyfp4::core {

enum class ActivationKind { kSwiglu, kSwigluClamped, kGptOss, kGeglu, kSitu, kRelu2, kSwigluStep };

// Five of the kinds are one formula, so kernels need no copy of themselves for each:
//   g = min(gate, gate_limit), u = clamp(up, -limit, limit)
//   g * sigmoid(alpha * g + cubic * g^3) * (u + up_offset)
struct Activation {
  ActivationKind kind = ActivationKind::kSwiglu;
  float alpha = 1;
  float cubic = 0;
  float limit = INFINITY;
  float gate_limit = INFINITY;
  float up_offset = 0;
  float beta = 4;  // SiTU's two soft limits
  float linear_beta = 25;

  // With the constants of the published models.
  static Activation of(ActivationKind kind) {
    switch (kind) {
      case ActivationKind::kSwigluClamped:
        return Activation{.kind = kind}.limited_to(10);
      case ActivationKind::kGptOss:
        return Activation{.kind = kind, .alpha = 1.702F, .up_offset = 1}.limited_to(7);
      case ActivationKind::kSwigluStep:
        return Activation{.kind = kind}.limited_to(7);
      case ActivationKind::kGeglu:  // (1 + tanh z) / 2 = sigmoid(2 z), and 2 sqrt(2 / pi) = 1.596
        return {.kind = kind, .alpha = 1.5957691216F, .cubic = 1.5957691216F * 0.044715F};
      default:
        return {.kind = kind};
    }
  }

  // kSwigluStep limits silu(gate). That rises wherever it is positive, so it is enough to limit the
  // gate, to the g that solves g = limit / sigmoid(g). Each turn at least halves the error.
  Activation limited_to(float value) const {
    Activation result = *this;
    double g = value;
    for (int turn = 0; kind == ActivationKind::kSwigluStep && turn < 40; ++turn) {
      g = value * (1 + std::exp(-g));
    }
    result.limit = value;
    result.gate_limit = static_cast<float>(g);
    return result;
  }

  constexpr bool gated() const { return kind != ActivationKind::kRelu2; }
  constexpr bool has_formula() const { return gated() && kind != ActivationKind::kSitu; }

  constexpr bool is_plain() const {
    return has_formula() && limit == INFINITY && cubic == 0 && up_offset == 0;
  }

  ANYFP4_HOST_DEVICE float formula(float gate, float up) const {
    const float g = at_most(gate, gate_limit);
    const float u = at_least(at_most(up, limit), -limit);
    return g * sigmoid(g, alpha + cubic * g * g) * (u + up_offset);
  }

  // The same in half the instructions, if it is_plain().
  ANYFP4_HOST_DEVICE float plain(float gate, float up) const {
    return gate * sigmoid(gate, alpha) * up;
  }

  ANYFP4_HOST_DEVICE static float relu2(float up) {
    const float positive = at_least(up, 0);
    return positive * positive;
  }

  // Calls `use` with a function of (gate, up), so that a loop inside it has no branch.
  template <typename User>
  ANYFP4_HOST_DEVICE void visit(User use) const {
    if (kind == ActivationKind::kRelu2) {
      use([](float /*gate*/, float up) { return relu2(up); });
    } else if (kind == ActivationKind::kSitu) {
      use([this](float gate, float up) {
        return soft_limit(gate, beta) * sigmoid(gate, 1) * soft_limit(up, linear_beta);
      });
    } else if (is_plain()) {
      use([this](float gate, float up) { return plain(gate, up); });
    } else {
      use([this](float gate, float up) { return formula(gate, up); });
    }
  }

  // at_most() and at_least(), unlike fmin and fmax, let a NaN through.
#ifdef __CUDA_ARCH__
  // Written in C, each of these comes with branches or extra steps that triple an epilogue's time.
  __device__ static float at_most(float z, float limit) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(z) : "f"(limit));
    return z;
  }
  __device__ static float at_least(float z, float limit) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(z) : "f"(limit));
    return z;
  }
  __device__ static float sigmoid(float z, float slope) {
    z *= slope * -std::numbers::log2e_v<float>;
    asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(z));
    return z;
  }
  __device__ static float soft_limit(float z, float to) { return to * tanhf(__fdividef(z, to)); }
#else
  static float at_most(float z, float limit) { return z > limit ? limit : z; }
  static float at_least(float z, float limit) { return z < limit ? limit : z; }
  static float sigmoid(float z, float slope) { return 1 / (1 + std::exp(-z * slope)); }
  static float soft_limit(float z, float to) { return to * std::tanh(z / to); }
#endif
};

}  // namespace anyfp4::core
