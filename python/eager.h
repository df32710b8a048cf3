// A layer's usual call: dense torch tensors on its device, and no options.
//
// In eager decoding the host sets the pace, and checks in Python take longer than the launches.
// This only recognizes such a call. For any other it gives None, and the package then copies what
// it must or says what is wrong.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <optional>
#include <vector>

#include "anyfp4/anyfp4.hpp"
#include "tensors.h"

namespace anyfp4 {

class Eager {
 public:
  // `storage` are the layer's tensors. Once torch has moved or written them, every call gives None.
  Eager(nanobind::object layer, nanobind::handle torch, const nanobind::list& storage);

  nanobind::object linear(nanobind::handle x) const;
  nanobind::object moe(nanobind::handle x, nanobind::handle ids, nanobind::handle weights,
                       nanobind::handle expert_map) const;

  // Whether nothing records or transforms torch's ops now, and a module's buffers are still the
  // layer's tensors.
  bool may_skip_op(const nanobind::dict& buffers) const;

 private:
  struct Mark {
    nanobind::object tensor;
    nanobind::str buffer;  // its name in a module
    void* data = nullptr;
    std::optional<int64_t> writes;  // which a tensor made in inference mode doesn't count
  };

  nanobind::object run(nanobind::handle x, const Dense& input, Call call) const;

  nanobind::object owner_;
  const Layer* layer_;
  int64_t inputs_;
  int64_t outputs_;
  Tensors tensors_;
  std::array<nanobind::object, 3> is_watched_;
  std::vector<Mark> marks_;
};

}  // namespace anyfp4
