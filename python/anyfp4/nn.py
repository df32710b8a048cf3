"""Our layers as torch ops and modules, for inference.

An op is opaque to `torch.compile` and chooses its kernel inside, so a compiled graph serves any
batch. Its workspace comes from torch's allocator and it runs on the current stream, so CUDA graphs
can capture it. It names its layer by a handle, since packed weights aren't tensors.
"""

import itertools
import weakref
from typing import Any, Generic, TypeVar

import torch

from . import layers

_Layer = TypeVar("_Layer", layers.Linear, layers.MoE)

_handles = itertools.count()
_layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _layer_of(handle: int) -> Any:
    if handle not in _layers:
        raise ValueError(f"there is no anyfp4 layer {handle}; its module has been deleted")
    return _layers[handle]


def _linear(x: torch.Tensor, handle: int, outputs: int) -> torch.Tensor:
    return _layer_of(handle)(x)


def _moe(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, handle: int) -> torch.Tensor:
    return _layer_of(handle)(x, ids, weights)


# Library's ops cost about a tenth as much for each call as custom_op's.
_library = torch.library.Library("anyfp4", "DEF")
_library.define("linear(Tensor x, int handle, int outputs) -> Tensor")
_library.define("moe(Tensor x, Tensor expert_ids, Tensor expert_weights, int handle) -> Tensor")
_library.impl("linear", _linear, "CompositeExplicitAutograd")
_library.impl("moe", _moe, "CompositeExplicitAutograd")
torch.library.register_fake(
    "anyfp4::linear", lambda x, handle, outputs: x.new_empty(*x.shape[:-1], outputs), lib=_library
)
torch.library.register_fake("anyfp4::moe", lambda x, *_: x.new_empty(x.shape), lib=_library)


class _Module(torch.nn.Module, Generic[_Layer]):  # type: ignore[misc]
    """It stays on its layer's device, whatever `.to()` says, and has nothing in a state dict."""

    def __init__(self, layer: _Layer) -> None:
        super().__init__()
        self.layer: _Layer = layer
        self.handle = next(_handles)
        _layers[self.handle] = layer

    def extra_repr(self) -> str:
        return repr(self.layer).partition("(")[2].removesuffix(")")

    def __deepcopy__(self, memo: object) -> "_Module[_Layer]":
        return type(self)(self.layer)  # Layers never change, so copies share one.


def _refuse_gradients(*inputs: torch.Tensor) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        raise ValueError("anyfp4 layers have no gradient: call them under torch.no_grad()")


class Linear(_Module[layers.Linear]):
    """An `anyfp4.Linear` as a module."""

    def __init__(self, layer: layers.Linear) -> None:
        if not isinstance(layer, layers.Linear):
            raise TypeError(f"expected an anyfp4.Linear, not {type(layer).__name__}")
        super().__init__(layer)
        self.in_features, self.out_features = layer.inputs, layer.outputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        _refuse_gradients(x)
        return torch.ops.anyfp4.linear(x, self.handle, self.out_features)


class MoE(_Module[layers.MoE]):
    """An `anyfp4.MoE` as a module, with the arguments that transformers gives its experts."""

    def __init__(self, layer: layers.MoE) -> None:
        if not isinstance(layer, layers.MoE):
            raise TypeError(f"expected an anyfp4.MoE, not {type(layer).__name__}")
        super().__init__(layer)
        self.num_experts = layer.experts

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        _refuse_gradients(hidden_states, top_k_weights)
        return torch.ops.anyfp4.moe(hidden_states, top_k_index, top_k_weights, self.handle)
