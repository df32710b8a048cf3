// Weights as an engine holds them for reading in place. This is written from the C API's
// description of them, and uses none of the library's index functions.
#pragma once

#include "harness/trial.h"

namespace anyfp4::core {

// With no experts, it is linear. Its gate and up share their global scales, as they must in place.
LayerSpec exportable(Synthetic& random, int64_t inputs, int64_t outputs, int64_t experts,
                     ActivationKind activation);

// Such a layer's arrays on a device.
class Exported {
 public:
  Exported(const LayerSpec& spec, const Backend& backend, bool in_halves = false);

  const InPlaceSpec& spec() const { return spec_; }
  void lend_to(Call& call) const;

 private:
  InPlaceWeight add(std::span<const Weight> parts, const Backend& backend);

  InPlaceSpec spec_;
  std::vector<Memory> arrays_;
  InPlaceWeight first_;
  std::optional<InPlaceWeight> down_;
};

}  // namespace anyfp4::core
