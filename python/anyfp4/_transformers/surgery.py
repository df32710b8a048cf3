"""Puts a checkpoint's FP4 layers into a model that transformers is loading."""

import inspect
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from .._native import CheckpointError
from .._tensors import dequantized, list_tensors, printable_only, read_tensors, require_loadable
from ..checkpoint import Checkpoint
from .modules import Experts, Linear, Llama4Moe
from .places import Places
from .saving import Matrix, Origin, Record, fingerprint

# Those of a quantized KV cache, and of FP8 activations, are of no use here.
UNUSED_SCALES = r"\.(([kv]|input|output)_scale|[kv]_bias)$"
# Falcon's only adds its bias in a step of its own.
PLAIN_LINEARS = ("Linear", "FalconLinear")


def require_shape(folder: Path, name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if list(found) != list(expected):
        raise CheckpointError(
            f"{folder}: {name}: it is {list(found)}, but config.json makes it {list(expected)}"
        )


def _cast_output(dtype: torch.dtype, _module: Any, _inputs: Any, output: Any) -> torch.Tensor:
    return output.to(dtype)


def _keep_activations_in(model: Any, dtype: torch.dtype) -> None:
    """transformers holds some of DeepSeek-V4 in FP32, and then multiplies that by 16-bit layers."""
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.to(dtype)
        elif type(module).__name__ == "DeepseekV4RMSNorm":
            module.register_forward_hook(partial(_cast_output, dtype))


def _hollow_out(module: Any) -> None:
    """Its parameters become plain attributes. transformers then doesn't look for them in the
    checkpoint, and the model's own code for initializing still finds them."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        setattr(module, name, parameter.detach())
        getattr(module, name)._is_hf_initialized = True


@dataclass
class Graft:
    """One of our modules, before it is made."""

    old: Any
    matrices: list[Matrix]
    dtype: torch.dtype
    moe: dict[str, Any] | None = None


class Surgery:
    def __init__(
        self,
        folder: Path,
        checkpoint: Checkpoint,
        precision: str | None,
        device: torch.device,
        key_mapping: dict[str, str] | None,
    ) -> None:
        self._folder, self._checkpoint, self._precision = folder, checkpoint, precision
        self._key_mapping = key_mapping
        self._device_map: dict[str, Any] = {"": device}
        self._grafts: dict[str, Graft] = {}
        self._twins: dict[str, str] = {}  # the places of tied layers, and of their sources
        self._stored = dict(read_tensors(folder, list_tensors(folder)))  # mapped, not read
        others = [name for names in checkpoint.contents["files"].values() for name in names]
        # What transformers will load.
        self.tensors = printable_only((name, self._stored[name]) for name in others)
        self._parts: defaultdict[str, list[str]] = defaultdict(list)  # of each module or stack
        for name in self._stored.keys() - set(others):
            self._parts[name.rpartition(".")[0]].append(name)

    def prepare(self, model: Any, record: Record) -> None:
        """While the model is a skeleton."""
        self._model, self._record = model, record
        self._places = Places(model, self._key_mapping)
        for name, layer in self._checkpoint.layers.items():
            if layer["op"] == "other" and self._places.has_layer(name):
                require_loadable(self._folder, layer)
        by_layer = defaultdict(list)
        for matrix in self._checkpoint.contents["matrices"]:
            by_layer[matrix.get("layer")].append(matrix)
        single = by_layer.pop(None, [])
        for name, matrices in by_layer.items():
            if not self._graft_experts(self._checkpoint.layers[name], matrices):
                single += matrices
        self._graft_linears(single)
        self._expand_fp8()
        self._untie()
        self.place_by(self._device_map)
        for graft in self._grafts.values():
            _hollow_out(graft.old)
            self._note_origin(graft.matrices)
        for name, values in self.tensors.items():
            key, pattern = self._places.of_tensor(name)
            if key is not None and pattern is None:
                record.names[key] = name
            elif re.search(UNUSED_SCALES, name):
                record.kept[name] = values.clone()
        self._shapes = {key: value.shape for key, value in model.state_dict().items()}
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, UNUSED_SCALES}
        del self._model

    def show_sizes(self) -> None:
        """For as long as transformers works out a device map."""
        for graft in self._grafts.values():
            names = {own[part][0] for own in graft.matrices for part in ("codes", "scales")}
            size = sum(self._stored[name].nbytes for name in names)
            stand_in = torch.empty(size, dtype=torch.uint8, device="meta")
            graft.old.packed = torch.nn.Parameter(stand_in, requires_grad=False)

    def place_by(self, device_map: dict[str, Any]) -> None:
        self._device_map = device_map
        for place, graft in self._grafts.items():
            graft.old._parameters.pop("packed", None)
            self._device_of(place)

    def finish(self, model: Any) -> None:
        """Once its other tensors are loaded."""
        # Beside a quantizer, transformers 5.17 takes tensors of any shape.
        for key, value in model.state_dict().items():
            require_shape(self._folder, key, value.shape, self._shapes[key])
        if model.config.model_type == "deepseek_v4":
            _keep_activations_in(model, model.get_input_embeddings().weight.dtype)
        if model.config.model_type == "rwkv":  # It would divide weights in place, for FP16's sake.
            model.config.rescale_every = 0
        for place, graft in self._grafts.items():
            model.set_submodule(place, self._make(graft, self._device_of(place)).eval())
        for place, source in self._twins.items():
            model.set_submodule(place, model.get_submodule(source))

    def _make(self, graft: Graft, device: str) -> Linear | Experts:
        module: Linear | Experts
        if graft.moe is not None:
            module = Experts(self._checkpoint.moe(graft.moe["name"], self._precision, device))
        else:
            names = [own["name"] for own in graft.matrices]
            module = Linear(self._checkpoint.linear(names, self._precision, device), graft.dtype)
        module.origin = Origin.of(module.layer, graft.matrices)
        return module

    def _device_of(self, place: str) -> str:
        within = [own for own in self._device_map if f"{place}.".startswith(f"{own}.") or not own]
        if not within:
            raise ValueError(f"device_map has no device for {place}")
        device = self._device_map[max(within, key=len)]
        if device == "disk":
            raise ValueError(
                f"device_map puts {place} on disk, but FP4 layers must be in the memory of "
                "a GPU or the CPU"
            )
        return f"cuda:{device}" if isinstance(device, int) else str(device)

    def _graft_experts(self, layer: dict[str, Any], matrices: list[Matrix]) -> bool:
        """False if the model doesn't call its experts as one layer."""
        if (place := self._places.of_experts(layer["name"])) is None:
            return False
        old = self._model.get_submodule(place)
        llama4 = type(old).__name__ == "Llama4TextExperts"
        if not llama4 and len(inspect.signature(old.forward).parameters) != 3:
            return False
        down = old.down_proj.mT if llama4 or getattr(old, "is_transposed", False) else old.down_proj
        shape = [layer["experts"], layer["outputs"], layer["intermediate"]]
        require_shape(self._folder, layer["name"], shape, down.shape)
        self._require_bias(getattr(old, "down_proj_bias", None), matrices[:1])
        self._grafts[place] = Graft(old, matrices, down.dtype, layer)
        if llama4:
            block = place.rpartition(".")[0]
            self._model.set_submodule(block, Llama4Moe(self._model.get_submodule(block)))
        return True

    def _graft_linears(self, matrices: list[Matrix]) -> None:
        parts: defaultdict[tuple[str, int], dict[int, Matrix]] = defaultdict(dict)
        for matrix in matrices:
            key, pattern = self._places.of_tensor(f"{matrix['name']}.weight")
            if key is None:
                continue
            place, _, leaf = key.rpartition(".")
            old = self._model.get_submodule(place)
            plain = type(old).__name__ in PLAIN_LINEARS or type(old) is Conv1D
            join = (0, 1) if pattern is None else self._places.part_of_join(pattern)
            if plain and leaf == "weight" and join is not None:
                parts[place, join[1]][join[0]] = matrix
            else:
                self._expand(matrix, key)
        for (place, count), found in parts.items():
            joined = [found[index] for index in sorted(found)]
            if len(joined) == count:
                self._graft_linear(place, joined)
                continue
            for matrix in joined:
                self._expand(matrix, f"{place}.weight")

    def _graft_linear(self, place: str, matrices: list[Matrix]) -> None:
        old = self._model.get_submodule(place)
        shapes = [self._checkpoint.weight(own["name"]).shape for own in matrices]
        found = sum(rows for rows, _ in shapes), shapes[0][1]
        expected = (old.weight.T if type(old) is Conv1D else old.weight).shape
        require_shape(self._folder, matrices[0]["name"], found, expected)
        self._require_bias(old.bias, matrices)
        self._grafts[place] = Graft(old, matrices, old.weight.dtype)

    def _require_bias(self, wanted: object, matrices: list[Matrix]) -> None:
        for matrix in matrices:
            if wanted is not None and "bias" not in matrix:
                cause = "its bias is missing, though config.json gives it one"
                raise CheckpointError(f"{self._folder}: {matrix['name']}: {cause}")

    def _expand(self, matrix: Matrix, key: str) -> None:
        """For a module that we have no layer for."""
        name = matrix["name"]
        floats = dict(dequantized(self._checkpoint, matrix))
        stored = {own: self._stored[own] for own in self._parts[name] if own != f"{name}.bias"}
        self._hand_over(f"{name}.weight", key, floats.pop(f"{name}.weight"), stored)
        self.tensors |= floats

    def _expand_fp8(self) -> None:
        for weights in self._checkpoint.contents["fp8"]:
            name = weights["tensor"]
            stored = {
                own: self.tensors.pop(own, self._stored[own]) for own in (name, *weights["scales"])
            }
            if (key := self._places.of_tensor(name)[0]) is not None:
                values = torch.from_numpy(self._checkpoint.dequantize(name))
                self._hand_over(name, key, values, stored)

    def _hand_over(
        self, name: str, key: str, values: torch.Tensor, stored: dict[str, torch.Tensor]
    ) -> None:
        self.tensors[name] = values.to(self._model.get_parameter_or_buffer(key).dtype)
        if stored:  # Part of a stack has no tensors of its own.
            self._record.expanded[name] = fingerprint(self.tensors[name]), stored

    def _untie(self) -> None:
        """Layers that share FP4 weights become one module."""
        tied = self._model.all_tied_weights_keys
        for target, source in list(tied.items()):
            place, origin = target.rpartition(".")[0], source.rpartition(".")[0]
            if place in self._grafts or origin in self._grafts:
                del tied[target]
            if place not in self._grafts and origin in self._grafts:
                self._twins[place] = origin
                _hollow_out(self._model.get_submodule(place))

    def _note_origin(self, matrices: list[Matrix]) -> None:
        packed = {own[part][0] for own in matrices for part in ("codes", "scales")}
        holders = {name.rpartition(".")[0] for name in packed}
        biases = {own["bias"] for own in matrices if "bias" in own}
        for name in biases.union(*(self._parts[holder] for holder in holders)):
            if name in packed:
                self._record.packed[name] = self._stored[name].to("meta")
            else:
                self._record.kept[name] = self._stored[name].clone()
