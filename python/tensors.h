// Reads and makes one device's torch tensors in as little time as torch allows, without its C++
// headers, so that one build suits any release.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <optional>
#include <span>

namespace anyfp4 {

// A contiguous tensor with at least one column. It is valid while the tensor is.
struct Dense {
  void* data = nullptr;
  int32_t dtype = 0;                 // an anyfp4_dtype
  std::span<const int64_t> leading;  // all of its shape but the columns
  int64_t rows = 1;
  int64_t columns = 0;
};

class Tensors {
 public:
  // For the device that `sample` is on.
  Tensors(nanobind::handle torch, nanobind::handle sample);

  // Nothing for a subclass, another device or a dtype that no call takes.
  std::optional<Dense> dense(nanobind::handle array) const;

  // Null if it has no memory.
  void* data(nanobind::handle tensor) const;

  // With the dtype of `like`, whose tensor is `owner`.
  nanobind::object empty(nanobind::handle owner, const Dense& like,
                         std::span<const int64_t> leading, int64_t columns) const;

  void* current_stream() const;

 private:
  struct Exchange;

  std::optional<nanobind::dlpack::dltensor> describe(nanobind::handle tensor) const;

  const Exchange* exchange_;  // null for an older torch, none of whose tensors then count as dense
  nanobind::dlpack::device device_;
  nanobind::object type_;
  std::array<nanobind::object, 5> dtypes_;  // by anyfp4_dtype
  nanobind::object empty_strided_;
  nanobind::object current_gpu_;  // null on a CPU
};

}  // namespace anyfp4
