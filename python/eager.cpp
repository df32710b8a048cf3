#include "eager.h"

#include <algorithm>

namespace nb = nanobind;

namespace anyfp4 {
namespace {

// Python caches the lookup of a name only if it is interned.
struct Names {
  static nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

  nb::handle data_ptr = interned("data_ptr");
  nb::handle device = interned("device");
  nb::handle dtype = interned("dtype");
  nb::handle is_contiguous = interned("is_contiguous");
  nb::handle new_empty = interned("new_empty");
  nb::handle shape = interned("shape");
  nb::handle version = interned("_version");
};

const Names& names() {
  static const Names own;
  return own;
}

void* pointer_in(nb::handle number) {
  return reinterpret_cast<void*>(nb::cast<uintptr_t>(number));  // NOLINT(performance-no-int-to-ptr)
}

void* data_of(nb::handle tensor) { return pointer_in(tensor.attr(names().data_ptr)()); }

int64_t writes_to(nb::handle tensor) { return nb::cast<int64_t>(tensor.attr(names().version)); }

// Memory from torch's allocator for the current GPU, without the cost of a tensor.
class Lease {
 public:
  Lease(nb::object address, nb::handle free) : address_(std::move(address)), free_(free) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    const nb::object result = nb::steal(PyObject_CallOneArg(free_.ptr(), address_.ptr()));
    if (!result.is_valid()) PyErr_WriteUnraisable(free_.ptr());
  }

  void* data() const { return pointer_in(address_); }

 private:
  nb::object address_;
  nb::handle free_;
};

bool have_same_rows(const nb::tuple& first, const nb::tuple& second) {
  if (first.size() != second.size()) return false;
  for (size_t axis = 0; axis + 1 < first.size(); ++axis) {
    if (!first[axis].equal(second[axis])) return false;
  }
  return true;
}

}  // namespace

Eager::Eager(nb::object layer, nb::handle torch, const nb::list& storage)
    : owner_(std::move(layer)),
      layer_(nb::cast<const Layer*>(owner_)),
      inputs_(layer_->info().inputs),
      outputs_(layer_->info().outputs),
      tensor_type_(torch.attr("Tensor")),
      dtypes_{torch.attr("bfloat16"), torch.attr("float16"), torch.attr("float32"),
              torch.attr("int32"), torch.attr("int64")},
      device_(storage[0].attr("device")),
      gpu_index_(device_.attr("index")) {
  // What torch's own compiled code calls. The public functions build objects each time.
  const nb::object inner = torch.attr("_C");
  is_watched_ = {inner.attr("_len_torch_dispatch_stack"),
                 inner.attr("_are_functorch_transforms_active"), inner.attr("_is_tracing")};
  if (!gpu_index_.is_none()) {
    current_stream_ = inner.attr("_cuda_getCurrentRawStream");
    current_gpu_ = inner.attr("_cuda_getDevice");
    allocate_ = inner.attr("_cuda_cudaCachingAllocator_raw_alloc");
    free_ = inner.attr("_cuda_cudaCachingAllocator_raw_delete");
  }
  for (const nb::handle tensor : storage) {
    const nb::str buffer = nb::str("storage_{}").format(marks_.size());
    Mark& mark = marks_.emplace_back(Mark{nb::borrow(tensor), buffer, data_of(tensor), {}});
    if (!nb::cast<bool>(tensor.attr("is_inference")())) mark.writes = writes_to(tensor);
  }
}

bool Eager::may_skip_op(const nb::dict& buffers) const {
  const auto says_yes = [](const nb::object& ask) { return PyObject_IsTrue(ask().ptr()) != 0; };
  const auto is_held = [&](const Mark& mark) {
    return PyDict_GetItem(buffers.ptr(), mark.buffer.ptr()) == mark.tensor.ptr();
  };
  return std::ranges::none_of(is_watched_, says_yes) && std::ranges::all_of(marks_, is_held);
}

std::optional<Eager::Dense> Eager::dense(nb::handle array) const {
  if (!array.type().is(tensor_type_) || !array.attr(names().device).equal(device_) ||
      !nb::cast<bool>(array.attr(names().is_contiguous)())) {
    return {};
  }
  const nb::object dtype = array.attr(names().dtype);
  const auto* found = std::ranges::find(dtypes_, dtype.ptr(), &nb::object::ptr);
  Dense result{nb::borrow<nb::tuple>(array.attr(names().shape)),
               static_cast<int32_t>(found - dtypes_.begin()), data_of(array), 1, 1};
  for (const nb::handle size : result.shape) {
    result.rows *= std::exchange(result.columns, nb::cast<int64_t>(size));
  }
  if (found == dtypes_.end() || result.shape.empty() || result.columns == 0) return {};
  return result;
}

nb::object Eager::linear(nb::handle x) const {
  const auto input = dense(x);
  Call call;
  call.top_k = 1;
  return input ? run(x, *input, call) : nb::none();
}

nb::object Eager::moe(nb::handle x, nb::handle ids, nb::handle weights,
                      nb::handle expert_map) const {
  const auto input = dense(x);
  const auto experts = dense(ids);
  const auto shares = dense(weights);
  if (!input || !experts || !shares || experts->dtype < ANYFP4_INT32 ||
      shares->dtype > ANYFP4_FP32 || !experts->shape.equal(shares->shape) ||
      !have_same_rows(input->shape, experts->shape)) {
    return nb::none();
  }
  Call call;
  call.top_k = experts->columns;
  call.expert_ids = experts->data;
  call.ids_dtype = experts->dtype;
  call.expert_weights = shares->data;
  call.weights_dtype = shares->dtype;
  if (!expert_map.is_none()) {
    const auto map = dense(expert_map);
    if (!map || map->dtype != ANYFP4_INT32 || map->shape.size() != 1) return nb::none();
    call.expert_map = static_cast<const int32_t*>(map->data);
    call.expert_map_size = map->columns;
  }
  return run(x, *input, call);
}

nb::object Eager::run(nb::handle x, const Dense& input, Call call) const {
  const auto is_stale = [](const Mark& mark) {
    return data_of(mark.tensor) != mark.data ||
           (mark.writes && writes_to(mark.tensor) != *mark.writes);
  };
  if (input.dtype > ANYFP4_FP32 || input.columns != inputs_ ||
      reinterpret_cast<uintptr_t>(input.data) % 16 != 0 || std::ranges::any_of(marks_, is_stale)) {
    return nb::none();
  }
  const nb::list shape(input.shape);
  shape[shape.size() - 1] = outputs_;
  const nb::object new_empty = x.attr(names().new_empty);
  nb::object out = new_empty(*shape);  // torch takes longer to parse a tuple.
  call.tokens = input.rows;
  call.dtype = input.dtype;
  call.x = input.data;
  call.out = data_of(out);

  nb::object stream;
  if (current_stream_.is_valid()) call.stream = pointer_in(stream = current_stream_(gpu_index_));
  nb::object workspace;
  std::optional<Lease> lease;
  call.workspace_bytes = layer_->call_workspace_bytes(call);
  if (call.workspace_bytes > 0 && stream.is_valid() && current_gpu_().equal(gpu_index_)) {
    call.workspace = lease.emplace(allocate_(call.workspace_bytes, stream), free_).data();
  } else if (call.workspace_bytes > 0) {
    const size_t element = input.dtype == ANYFP4_FP32 ? 4 : 2;
    workspace = new_empty((call.workspace_bytes + element - 1) / element);
    call.workspace = data_of(workspace);
  }
  {
    const nb::gil_scoped_release unlocked;
    layer_->run(call);
  }
  return out;
}

}  // namespace anyfp4
