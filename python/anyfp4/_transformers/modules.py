"""Our layers as a transformers model expects its own to be."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import layers, nn
from .._gradients import expand

FROZEN = (
    "FP4 weights can't be changed. Keep an adapter beside them, or merge it into the 16-bit model "
    "and quantize that"
)


class Frozen(torch.Tensor):  # type: ignore[misc]
    """Stands for a weight or a bias. Its shape, dtype and device cost nothing, an operation that
    needs its values expands them for itself, and one that would change them is refused."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    values: Callable[[], torch.Tensor]

    @staticmethod
    def of(like: torch.Tensor, shape: tuple[int, ...], values: Callable[[], torch.Tensor]) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(
            Frozen, shape, dtype=like.dtype, device=like.device
        )
        tensor.values = values
        return tensor

    @property
    def data(self) -> "Frozen":
        return self

    @data.setter
    def data(self, _: object) -> None:
        raise ValueError(FROZEN)

    def __setitem__(self, *_: object) -> None:
        raise ValueError(FROZEN)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments):
            given = args[index] if index < len(args) else kwargs.get(argument.name)
            written = argument.alias_info is not None and argument.alias_info.is_write
            if written and any(isinstance(own, Frozen) for own in tree_leaves(given)):
                raise ValueError(FROZEN)
        args, kwargs = tree_map_only(Frozen, lambda own: own.values(), (args, kwargs))
        return func(*args, **kwargs)


def _dtype_for(x: torch.Tensor, device: torch.device) -> torch.dtype:
    """GPU kernels take no FP32."""
    if torch.is_autocast_enabled(kind := "cuda" if x.is_cuda else "cpu"):
        return torch.get_autocast_dtype(kind)
    return torch.bfloat16 if x.dtype == torch.float32 and device.type == "cuda" else x.dtype


def _weight_of(layer: layers.Linear, dtype: torch.dtype) -> torch.Tensor:
    return torch.cat([expand(part, dtype) for part in layer.unpack()])


def _bias_of(layer: layers.Linear, like: torch.Tensor) -> torch.Tensor:
    return like.new_tensor(np.concatenate([own["bias"] for own in layer._storage.floats()]))


class Linear(nn.Linear, torch.nn.Linear):  # type: ignore[misc]
    """It is a torch.nn.Linear too, for PEFT and for models that read `weight`."""

    def __init__(self, layer: layers.Linear, dtype: torch.dtype) -> None:
        super().__init__(layer)
        self._dtype = dtype
        self._has_bias = all(info.has_bias for info in layer._storage.weight_infos())

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self._dtype = fn(self._like()).dtype
        return super()._apply(fn, recurse)

    def _like(self) -> torch.Tensor:
        return self.storage_0.new_empty(0, dtype=self._dtype)

    @property
    def weight(self) -> torch.Tensor:
        shape = self.out_features, self.in_features
        return Frozen.of(self._like(), shape, partial(_weight_of, self.layer, self._dtype))

    @property
    def bias(self) -> torch.Tensor | None:
        if not self._has_bias:
            return None
        like = self._like()
        return Frozen.of(like, (self.out_features,), partial(_bias_of, self.layer, like))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        device = self._buffers["storage_0"].device
        dtype = _dtype_for(x, device)
        if x.device == device and x.dtype == dtype:
            return super().forward(x)
        # A layer that `device_map` left on the CPU runs there.
        y = super().forward(x.to(device, dtype))
        return y.to(x.device, dtype if torch.is_autocast_enabled(x.device.type) else x.dtype)


class Experts(nn.MoE):
    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
        shared_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        x, device = hidden_states, self._buffers["storage_0"].device
        dtype = _dtype_for(x, device)
        if x.device == device and x.dtype == dtype:
            return super().forward(x, top_k_index, top_k_weights, shared_weights)
        routing = top_k_index.to(device), top_k_weights.to(device)
        shares = None if shared_weights is None else shared_weights.to(device)
        return super().forward(x.to(device, dtype), *routing, shares).to(x)


class Llama4Moe(torch.nn.Module):  # type: ignore[misc]
    """transformers gives every Llama-4 expert every token, so its experts take no routing."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.router, self.shared_expert = block.router, block.shared_expert
        self.experts = block.experts
        self.top_k = block.top_k

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        ids = logits.topk(self.top_k).indices
        return self.shared_expert(x) + self.experts(x, ids, scores.gather(1, ids)), logits
