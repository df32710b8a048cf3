"""Our layers as torch ops.

An op is opaque to `torch.compile` and chooses its kernel inside, so a compiled graph serves any
batch. Its workspace comes from torch's allocator and it runs on the current stream, so CUDA graphs
can capture it. It takes a layer's storage and the name of its *form*, which is all that the layer
is apart from its weights' values. So a graph traced for one layer serves every other of that form.
"""

import itertools
import weakref
from collections import defaultdict
from typing import Any

import torch

from .routing import router_logits

# About a wave of our blocks. With more, cuBLAS's larger tiles are quicker.
MOST_LOGITS = 128 * 128

_by_form: defaultdict[str, weakref.WeakSet[Any]] = defaultdict(weakref.WeakSet)
_by_address: weakref.WeakValueDictionary[tuple[int, ...], Any] = weakref.WeakValueDictionary()
_by_handle: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_handles = itertools.count()


def register(layer: Any, form: str) -> int:
    """Returns a handle for the ops that take one."""
    _by_form[form].add(layer)
    _by_address[tuple(layer._storage.addresses())] = layer
    _by_handle[handle := next(_handles)] = layer
    return handle


def layer_on(storage: list[torch.Tensor], form: str) -> Any:
    addresses = [tensor.data_ptr() for tensor in storage]
    layer = _by_address.get(tuple(addresses))
    if layer is not None and layer._storage.addresses() == addresses:
        return layer
    # These are copies, or a layer's tensors have been given other memory.
    alike = [own for own in _by_form[form] if own.device == str(storage[0].device)]
    for layer in alike:
        if layer._storage.addresses() == addresses:
            _by_address[tuple(addresses)] = layer
            return layer
    if not alike:
        raise ValueError(f"there is no anyfp4 layer of this form on {storage[0].device}")
    return alike[0]._on(storage)


def _layer_of(handle: int) -> Any:
    if handle not in _by_handle:
        raise ValueError(f"there is no anyfp4 layer {handle}; its module has been deleted")
    return _by_handle[handle]


def _packed_linear(
    x: torch.Tensor, storage: list[torch.Tensor], form: str, outputs: int
) -> torch.Tensor:
    return layer_on(storage, form)(x)


def _packed_moe(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    storage: list[torch.Tensor],
    form: str,
    expert_map: torch.Tensor | None,
    shared_weights: torch.Tensor | None = None,
) -> torch.Tensor:
    return layer_on(storage, form)._route(x, ids, weights, expert_map, shared_weights)


def logits_of_any_batch(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    if x.numel() // x.shape[-1] * len(weight) > MOST_LOGITS:
        return torch.nn.functional.linear(x, weight, bias)
    return router_logits(x, weight, bias)


def _fake_linear(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], rest[-1])


def _fake_moe(x: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape)


# Library's ops cost about a tenth as much for each call as custom_op's.
_library = torch.library.Library("anyfp4", "DEF")


def _define(name: str, arguments: str, run: Any, fake: Any) -> None:
    _library.define(f"{name}({arguments}) -> Tensor")
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"anyfp4::{name}", fake, lib=_library)


_ROUTED = "Tensor x, Tensor expert_ids, Tensor expert_weights"
_PACKED = "Tensor[] storage, str form"
_define("packed_linear", f"Tensor x, {_PACKED}, int outputs", _packed_linear, _fake_linear)
_define(
    "packed_moe",
    f"{_ROUTED}, {_PACKED}, Tensor? expert_map, Tensor? shared_weights=None",
    _packed_moe,
    _fake_moe,
)
_define(
    "router_logits",
    "Tensor x, Tensor weight, Tensor? bias",
    logits_of_any_batch,
    lambda x, weight, bias: _fake_linear(x, len(weight)),
)

# These name a layer by its module's `handle`.
_define(
    "linear",
    "Tensor x, int handle, int outputs",
    lambda x, handle, outputs: _layer_of(handle)(x),
    _fake_linear,
)
_define(
    "moe",
    f"{_ROUTED}, int handle",
    lambda x, ids, weights, handle: _layer_of(handle)(x, ids, weights),
    _fake_moe,
)
