"""A model's tensors as its checkpoint had them, for `save_pretrained`.

Codes and block scales are unpacked from the layers, to the places that they were read from.
"""

import hashlib
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from .modules import Experts, Linear

Tensors = dict[str, torch.Tensor]
Matrix = dict[str, Any]  # of `Checkpoint.contents`


def fingerprint(values: torch.Tensor) -> tuple[torch.dtype, bytes]:
    stored = values.detach().cpu().contiguous().view(torch.uint8).numpy()
    return values.dtype, hashlib.sha256(stored).digest()


def _digest_of_floats(layer: Any) -> bytes:
    arrays = (own for floats in layer._storage.floats() for own in floats.values())
    return hashlib.sha256(b"".join(own.tobytes() for own in arrays if own is not None)).digest()


@dataclass
class Origin:
    """What one of our modules was made from."""

    matrices: list[Matrix]
    digest: bytes

    @classmethod
    def of(cls, layer: Any, matrices: list[Matrix]) -> "Origin":
        return cls(matrices, _digest_of_floats(layer))

    def __deepcopy__(self, _: object) -> "Origin":
        return self


@dataclass
class Record:
    """What a checkpoint has that its model doesn't."""

    names: dict[str, str] = field(default_factory=dict)  # in the files, by those in the model
    packed: Tensors = field(default_factory=dict)  # on the meta device: codes and block scales
    kept: Tensors = field(default_factory=dict)  # FP4's other scales and biases, and the cache's
    # For weights that the model holds in 16 bits: their fingerprint, and what the files had.
    expanded: dict[str, tuple[Any, Tensors]] = field(default_factory=dict)
    conversions: list[Any] | None = None

    def __deepcopy__(self, _: object) -> "Record":
        return self

    # pickle alone can't read an FP8 tensor back.
    def __getstate__(self) -> bytes:
        torch.save(vars(self), saved := io.BytesIO())
        return saved.getvalue()

    def __setstate__(self, saved: bytes) -> None:
        vars(self).update(torch.load(io.BytesIO(saved), weights_only=False))

    def tensors_of(self, model: Any) -> Tensors:
        tensors = self._other_tensors(model)
        for name, (original, stored) in self.expanded.items():
            if name in tensors and fingerprint(tensors[name]) == original:
                del tensors[name]
                tensors |= stored
        ours = {name: own for name, own in model.named_modules() if hasattr(own, "origin")}
        return tensors | self.kept | self._unpacked(ours.items())

    def _other_tensors(self, model: Any) -> Tensors:
        state: Tensors = {}
        for name, module in model.named_modules(remove_duplicate=False):
            if not isinstance(module, Linear | Experts):
                module._save_to_state_dict(state, f"{name}." if name else "", False)
        state = remove_tied_weights_from_state_dict(state, model)
        state = {
            key: load_offloaded_parameter(model, key) if own.is_meta else own
            for key, own in state.items()
        }
        renamed = {self.names[key]: state.pop(key) for key in list(state) if key in self.names}
        model._weight_conversions = self.conversions
        try:
            return renamed | dict(revert_weight_conversion(model, state))
        finally:
            model._weight_conversions = []  # So transformers doesn't rename what we give it.

    def _unpacked(self, modules: Iterable[tuple[str, Any]]) -> Tensors:
        tensors = {name: torch.empty_like(own, device="cpu") for name, own in self.packed.items()}
        filled = set()
        for name, module in modules:
            if _digest_of_floats(module.layer) != module.origin.digest:
                raise ValueError(
                    f"{name} has other scales or biases than its checkpoint, which may not be able "
                    "to hold them: save the model's state_dict() instead"
                )
            weights = module.layer.unpack("cpu")
            for index, matrix in enumerate(module.origin.matrices):
                in_moe = isinstance(module, Experts)
                weight = weights[matrix["role"] if in_moe else index]
                for part in ("codes", "scales"):
                    values = getattr(weight, part)
                    values = values[matrix["expert"]] if in_moe else values
                    tensor, first, *strides = matrix[part]
                    place = tensors[tensor].view(torch.uint8)
                    place.as_strided(values.shape, strides, first).copy_(values)
                    filled.add(tensor)
        if lost := sorted(set(tensors) - filled):
            raise ValueError(f"the layer of {lost[0]} has been replaced, so it can't be saved")
        return tensors
