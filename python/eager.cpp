#include "eager.h"

#include <algorithm>

namespace nb = nanobind;

namespace anyfp4 {
namespace {

int64_t writes_to(nb::handle tensor) {
  // Python caches the lookup of a name only if it is interned.
  static const nb::handle name = PyUnicode_InternFromString("_version");
  return nb::cast<int64_t>(tensor.attr(name));
}

}  // namespace

Eager::Eager(nb::object layer, nb::handle torch, const nb::list& storage)
    : owner_(std::move(layer)),
      layer_(nb::cast<const Layer*>(owner_)),
      inputs_(layer_->info().inputs),
      outputs_(layer_->info().outputs),
      tensors_(torch, storage[0]) {
  const nb::object inner = torch.attr("_C");
  is_watched_ = {inner.attr("_len_torch_dispatch_stack"),
                 inner.attr("_are_functorch_transforms_active"), inner.attr("_is_tracing")};
  for (const nb::handle tensor : storage) {
    const nb::str buffer = nb::str("storage_{}").format(marks_.size());
    Mark& mark = marks_.emplace_back(Mark{nb::borrow(tensor), buffer, tensors_.data(tensor), {}});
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

nb::object Eager::linear(nb::handle x) const {
  const auto input = tensors_.dense(x);
  Call call;
  call.top_k = 1;
  return input ? run(x, *input, call) : nb::none();
}

nb::object Eager::moe(nb::handle x, nb::handle ids, nb::handle weights,
                      nb::handle expert_map) const {
  const auto input = tensors_.dense(x);
  const auto experts = tensors_.dense(ids);
  const auto shares = tensors_.dense(weights);
  if (!input || !experts || !shares || experts->dtype < ANYFP4_INT32 ||
      shares->dtype > ANYFP4_FP32 || experts->columns != shares->columns ||
      !std::ranges::equal(input->leading, experts->leading) ||
      !std::ranges::equal(input->leading, shares->leading)) {
    return nb::none();
  }
  Call call;
  call.top_k = experts->columns;
  call.expert_ids = experts->data;
  call.ids_dtype = experts->dtype;
  call.expert_weights = shares->data;
  call.weights_dtype = shares->dtype;
  if (!expert_map.is_none()) {
    const auto map = tensors_.dense(expert_map);
    if (!map || map->dtype != ANYFP4_INT32 || !map->leading.empty()) return nb::none();
    call.expert_map = static_cast<const int32_t*>(map->data);
    call.expert_map_size = map->columns;
  }
  return run(x, *input, call);
}

nb::object Eager::run(nb::handle x, const Dense& input, Call call) const {
  const auto is_stale = [&](const Mark& mark) {
    return tensors_.data(mark.tensor) != mark.data ||
           (mark.writes && writes_to(mark.tensor) != *mark.writes);
  };
  if (input.dtype > ANYFP4_FP32 || input.columns != inputs_ ||
      reinterpret_cast<uintptr_t>(input.data) % 16 != 0 || std::ranges::any_of(marks_, is_stale)) {
    return nb::none();
  }
  nb::object out = tensors_.empty(x, input, input.leading, outputs_);
  call.tokens = input.rows;
  call.dtype = input.dtype;
  call.x = input.data;
  call.out = tensors_.data(out);
  call.stream = tensors_.current_stream();
  call.workspace_bytes = layer_->call_workspace_bytes(call);
  nb::object workspace;
  if (const auto bytes = static_cast<int64_t>(call.workspace_bytes); bytes > 0) {
    const int64_t element = input.dtype == ANYFP4_FP32 ? 4 : 2;
    workspace = tensors_.empty(x, input, {}, (bytes + element - 1) / element);
    call.workspace = tensors_.data(workspace);
  }
  {
    const nb::gil_scoped_release unlocked;
    layer_->run(call);
  }
  return out;
}

}  // namespace anyfp4
