#include "tensors.h"

#include <algorithm>

namespace nb = nanobind;

namespace anyfp4 {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr nb::dlpack::dtype dtype_of(Code code, uint8_t bits) {
  return {static_cast<uint8_t>(code), bits, 1};
}

// By anyfp4_dtype.
constexpr std::array kDtypes = {dtype_of(Code::Bfloat, 16), dtype_of(Code::Float, 16),
                                dtype_of(Code::Float, 32), dtype_of(Code::Int, 32),
                                dtype_of(Code::Int, 64)};

}  // namespace

// The table of C functions that DLPack 1 has a tensor's type publish. Those that fail return
// non-zero, with a Python error set.
struct Tensors::Exchange {
  static const Exchange* of(nb::handle type) {
    const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
    if (!nb::isinstance<nb::capsule>(capsule)) return nullptr;
    const auto* table = static_cast<const Exchange*>(nb::borrow<nb::capsule>(capsule).data());
    while (table != nullptr && table->major_version != 1) table = table->older;
    return table;
  }

  uint32_t major_version;
  uint32_t minor_version;
  const Exchange* older;
  std::array<void*, 3> for_owned_tensors;
  int (*describe)(void* tensor, nb::dlpack::dltensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
};

Tensors::Tensors(nb::handle torch, nb::handle sample)
    : exchange_(Exchange::of(torch.attr("Tensor"))),
      type_(torch.attr("Tensor")),
      dtypes_{torch.attr("bfloat16"), torch.attr("float16"), torch.attr("float32"),
              torch.attr("int32"), torch.attr("int64")} {
  const auto described = describe(sample);
  if (!described) return;
  device_ = described->device;
  // What torch's own compiled code allocates with. It skips the parser and the dispatcher.
  const nb::object inner = torch.attr("_C");
  const bool on_gpu = device_.device_type == nb::device::cuda::value;
  empty_strided_ = inner.attr("_dynamo").attr("guards").attr(on_gpu ? "_empty_strided_cuda"
                                                                    : "_empty_strided_cpu");
  if (on_gpu) current_gpu_ = inner.attr("_cuda_getDevice");
}

std::optional<nb::dlpack::dltensor> Tensors::describe(nb::handle tensor) const {
  if (exchange_ == nullptr) return {};
  nb::dlpack::dltensor result;
  if (exchange_->describe(tensor.ptr(), &result) != 0) {
    PyErr_Clear();
    return {};
  }
  result.data = static_cast<uint8_t*>(result.data) + result.byte_offset;
  return result;
}

void* Tensors::data(nb::handle tensor) const {
  const auto described = describe(tensor);
  return described ? described->data : nullptr;
}

std::optional<Dense> Tensors::dense(nb::handle array) const {
  const auto own = array.type().is(type_) ? describe(array) : std::nullopt;
  if (!own || own->device.device_type != device_.device_type ||
      own->device.device_id != device_.device_id || own->ndim == 0) {
    return {};
  }
  const std::span<const int64_t> shape(own->shape, own->ndim);
  const auto* dtype = std::ranges::find(kDtypes, own->dtype);
  if (dtype == kDtypes.end() || shape.back() == 0) return {};
  int64_t elements = 1;
  for (int axis = own->ndim - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && own->strides[axis] != elements) return {};
    elements *= shape[axis];
  }
  return Dense{own->data, static_cast<int32_t>(dtype - kDtypes.begin()),
               shape.first(shape.size() - 1), elements / shape.back(), shape.back()};
}

nb::object Tensors::empty(nb::handle owner, const Dense& like, std::span<const int64_t> leading,
                          int64_t columns) const {
  const auto axes = std::ssize(leading) + 1;
  const nb::object shape = nb::steal(PyTuple_New(axes));
  const nb::object strides = nb::steal(PyTuple_New(axes));
  if (!shape.is_valid() || !strides.is_valid()) throw nb::python_error();
  for (int64_t axis = axes - 1, stride = 1; axis >= 0; --axis) {
    const int64_t size = axis == axes - 1 ? columns : leading[axis];
    PyTuple_SET_ITEM(shape.ptr(), axis, nb::int_(size).release().ptr());
    PyTuple_SET_ITEM(strides.ptr(), axis, nb::int_(stride).release().ptr());
    stride *= std::max<int64_t>(size, 1);
  }
  // The quick way knows only the current GPU.
  if (current_gpu_.is_valid() && nb::cast<int32_t>(current_gpu_()) != device_.device_id) {
    return owner.attr("new_empty")(shape);
  }
  return empty_strided_(shape, strides, dtypes_.at(like.dtype));
}

void* Tensors::current_stream() const {
  void* stream = nullptr;
  if (current_gpu_.is_valid() &&
      exchange_->current_stream(device_.device_type, device_.device_id, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

}  // namespace anyfp4
