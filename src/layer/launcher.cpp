#include "layer/launcher.h"

namespace anyfp4::core {

Work Work::piece(int64_t first_token, int64_t most) const {
  const auto offset = [&](int64_t stride, Dtype dtype) {
    return first_token * stride * bytes_of(dtype);
  };
  Work part = *this;
  part.problem.tokens = std::min(most, problem.tokens - first_token);
  part.x = static_cast<const uint8_t*>(x) + offset(x_stride, problem.dtype);
  part.out = static_cast<uint8_t*>(out) + offset(out_stride, problem.dtype);
  if (!problem.is_moe()) return part;
  const int given = routing.top_k - routing.shared;
  part.routing.ids = static_cast<const uint8_t*>(routing.ids) + offset(given, routing.ids_dtype);
  part.routing.weights =
      static_cast<const uint8_t*>(routing.weights) + offset(given, routing.weights_dtype);
  if (routing.shared_weights != nullptr) {
    part.routing.shared_weights = static_cast<const uint8_t*>(routing.shared_weights) +
                                  offset(1, routing.shared_weights_dtype);
  }
  if (adapter.addend != nullptr) {
    part.adapter.addend = static_cast<const uint8_t*>(adapter.addend) +
                          offset(given * problem.first.rows, problem.dtype);
  }
  if (adapter.intermediate != nullptr) {
    part.adapter.intermediate = static_cast<uint8_t*>(adapter.intermediate) +
                                offset(given * problem.down.columns, problem.dtype);
  }
  return part;
}

}  // namespace anyfp4::core
