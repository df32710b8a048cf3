"""Our layers as torch modules. Their weights are frozen, and gradients pass through them."""

import copy
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch.compiler import is_compiling

from . import _gradients, _ops, _state, layers

_Layer = TypeVar("_Layer", layers.Linear, layers.MoE)


class _Module(torch.nn.Module, Generic[_Layer]):  # type: ignore[misc]
    """Its buffers are its layer's storage. What it saves is the unpacked weights."""

    _version = 2  # A state dict of version 1 has nothing for it.

    def __init__(self, layer: _Layer) -> None:
        torch.nn.Module.__init__(self)  # A subclass may be a torch.nn.Linear too.
        self._names: tuple[str, ...] = ()
        self._adopt(layer)

    def _adopt(self, layer: _Layer) -> None:
        for name in self._names:
            delattr(self, name)
        self._names = tuple(f"storage_{index}" for index in range(len(layer.storage)))
        for name, array in zip(self._names, layer.storage, strict=True):
            self.register_buffer(name, torch.as_tensor(array, device=layer.device), False)
        table = layer._expert_map
        table = None if table is None else torch.as_tensor(table, device=layer.device)
        self.register_buffer("expert_map", table, False)
        self._layer: _Layer | None = layer
        self._form = layer._form()
        self.handle = _ops.register(layer, self._form)

    def _storage(self) -> list[torch.Tensor]:
        return [getattr(self, name) for name in self._names]

    def _can_skip_op(self, x: torch.Tensor) -> bool:
        """Going through an op doubles the host's time, and matters only to what traces it."""
        if is_compiling() or type(x) is not torch.Tensor or (layer := self._layer) is None:
            return False
        eager = layer._storage.eager
        return eager is not None and eager.may_skip_op(self._buffers) and not x.is_meta

    @property
    def layer(self) -> _Layer:
        if self._layer is None:
            raise ValueError("this anyfp4 module has no weights, since it was on the meta device")
        if self._layer._storage.addresses() != [own.data_ptr() for own in self._storage()]:
            self._adopt(self._layer._on(self._storage()))  # Its buffers were replaced.
        return self._layer

    @layer.setter
    def layer(self, layer: _Layer) -> None:
        self._adopt(layer)

    def extra_repr(self) -> str:
        return repr(self._layer).partition("(")[2].removesuffix(")")

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Behind `.to()` and its kin. Another device has another layout, so that packs again."""
        probe = self._storage()[0].new_ones(1)
        target = fn(probe).device
        if self._layer is None or target.type == "meta":
            self._layer = None
            return super()._apply(fn, recurse)
        if target != probe.device:
            self._adopt(self.layer._to(str(target)))
        elif probe.is_shared() and not probe.is_cuda:
            super()._apply(fn, recurse)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        layer = copy.deepcopy(self.layer, memo) if self._layer is not None else None
        duplicate.__setstate__(copy.deepcopy(self._plain_state(), memo) | {"_layer": layer})
        return duplicate

    def _plain_state(self) -> dict[str, Any]:
        """Without the layer and the buffers that stand for it."""
        state: dict[str, Any] = super().__getstate__()
        if self._layer is not None:
            ours = (*self._names, "expert_map")
            buffers = {name: own for name, own in self._buffers.items() if name not in ours}
            state |= {"_buffers": buffers, "_names": (), "_layer": None}
        return state

    def __getstate__(self) -> dict[str, Any]:
        if self._layer is None:
            return self._plain_state()
        # An empty tensor carries the device, so that torch.load's map_location moves the module.
        saved = type(self.layer), self.layer._recipe(), self._storage()[0].new_empty(0)
        return self._plain_state() | {"_layer": saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        layer = state["_layer"]
        if isinstance(layer, tuple):
            kind, recipe, place = layer
            layer = kind._made_from(*recipe, str(place.device))
        if layer is not None:
            self._adopt(layer)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep)
        if self._layer is not None:
            tensors = _state.tensors_of(self.layer)
            destination.update({prefix + key: own for key, own in tensors.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        keys = _state.keys_of(self.layer)
        given = {key: state_dict[prefix + key] for key in keys if prefix + key in state_dict}
        rest = {key: own for key, own in state_dict.items() if key[len(prefix) :] not in given}
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)
        if not given and metadata.get("version") == 1:
            return
        missing += [prefix + key for key in keys if key not in given]
        if not given:
            return
        if len(given) < len(keys):
            given = _state.tensors_of(self.layer) | given
        try:
            # In place, as torch's modules do, and only once all of it is known to be good.
            loaded = self.layer._like(_state.weights_of(self.layer, given))
        except (TypeError, ValueError) as error:
            errors.append(f"{prefix.removesuffix('.') or type(self).__name__}: {error}")
            return
        for own, new in zip(self._storage(), loaded.storage, strict=True):
            own.copy_(new)
        self.layer.refresh()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_with_gradients(self, through: Any, *inputs: torch.Tensor | None) -> torch.Tensor:
        return through.apply(self._run, self.layer, *inputs)


class Linear(_Module[layers.Linear]):
    """An `anyfp4.Linear` as a module."""

    def __init__(self, layer: layers.Linear) -> None:
        if not isinstance(layer, layers.Linear):
            raise TypeError(f"expected an anyfp4.Linear, not {type(layer).__name__}")
        super().__init__(layer)
        self.in_features, self.out_features = layer.inputs, layer.outputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return self._run_with_gradients(_gradients.ThroughLinear, x)
        return self._run(x)

    def _run(self, x: torch.Tensor) -> torch.Tensor:
        if self._can_skip_op(x):
            return self._layer(x)  # type: ignore[misc]
        return torch.ops.anyfp4.packed_linear(x, self._storage(), self._form, self.out_features)


class MoE(_Module[layers.MoE]):
    """An `anyfp4.MoE` as a module, with the arguments that transformers gives its experts."""

    def __init__(self, layer: layers.MoE) -> None:
        if not isinstance(layer, layers.MoE):
            raise TypeError(f"expected an anyfp4.MoE, not {type(layer).__name__}")
        super().__init__(layer)
        self.num_experts = layer.experts

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
        shared_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if torch.is_grad_enabled():
            inputs = hidden_states, top_k_index, top_k_weights, shared_weights
            if any(own is not None and own.requires_grad for own in inputs):
                return self._run_with_gradients(_gradients.ThroughMoE, *inputs)
        return self._run(hidden_states, top_k_index, top_k_weights, shared_weights)

    def _run(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, shared: torch.Tensor | None
    ) -> torch.Tensor:
        if self._can_skip_op(x):
            table = self._buffers["expert_map"]
            return self._layer._route(x, ids, weights, table, shared)  # type: ignore[union-attr]
        packed = self._storage(), self._form, self.expert_map
        return torch.ops.anyfp4.packed_moe(x, ids, weights, *packed, shared)
