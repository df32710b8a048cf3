"""A checkpoint as the models of SGLang and TensorRT-LLM are given it.

They get none of an FP4 layer's tensors, and so need know no dialect. A linear layer's weight is a
column of *tags* instead, one for each row. The model renames, fuses and shards those as it would
the rows, and the tags that arrive say which rows to pack, straight from the files.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any

import torch

from ._engines import biased_layers, refuse_other_activation
from ._native import CheckpointError
from ._tensors import Named, dequantized, read_tensors, require_loadable
from .checkpoint import Checkpoint

ROW_BITS = 32  # of a tag. Above them is its matrix's number, from 1.
CACHE_SCALE = re.compile(r"\.[kv]_(scale|bias)$")
# Most models don't say what they fuse.
FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj_with_mqa": ["q_a_proj", "kv_a_proj_with_mqa"],
}


def blank_tags(rows: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.full((rows, 1), -1, dtype=torch.int64), requires_grad=False)


def _block_of(name: str) -> tuple[str | None, ...]:
    """Names differ between a checkpoint and a model, but for a layer's number and its tower."""
    tower = re.search(r"(?:^|[._])(vis|audio|mtp)", name)
    number = re.search(r"(?:^|\.)(\d+)\.", name)
    return tower and tower[1], number and number[1]


class Source:
    def __init__(self, folder: Path) -> None:
        self.folder, self.checkpoint = folder, Checkpoint(folder)
        self.biased = biased_layers(self.checkpoint)
        self._singles: list[dict[str, Any]] = []
        self.experts: defaultdict[str, dict[tuple[int, str], str]] = defaultdict(dict)
        for own in self.checkpoint.contents["matrices"]:
            if "expert" in own:
                self.experts[own["layer"]][own["expert"], own["role"]] = own["name"]
            else:
                self._singles.append(own)
        self._linear = {own["name"] for own in self._singles if own["linear"]}
        self._by_block = defaultdict(list)
        for name, layer in self.checkpoint.layers.items():
            require_loadable(folder, layer)
            self._by_block[_block_of(name)].append(name)
        self._tagged: set[str] = set()
        self._placed: set[str] = set()

    def error(self, layer: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.folder}: {layer}: {cause}")

    def tag(self, module: str, fused: Mapping[str, Sequence[str]] = FUSED) -> bool:
        """False, and no tags, unless all of a linear layer's parts are FP4."""
        parent, dot, last = module.rpartition(".")
        if last == "kv_b_proj":  # Latent attention multiplies by parts of its weight itself.
            return False
        for parts in ([last], fused.get(last, ())):
            names = [self._stored_name(parent + dot + own) for own in parts]
            if names and self._linear.issuperset(names):
                self._tagged.update(map(str, names))
                return True
        return False

    def experts_in(self, module: str) -> dict[str, Any]:
        """The entry of `Checkpoint.layers`, whether they are FP4 or not."""
        names = [own for own in self._by_block[_block_of(module)] if own.endswith(".experts")]
        if len(names) != 1:
            raise self.error(module, f"the checkpoint has {len(names)} layers for these experts")
        self._placed.add(names[0])
        return self.checkpoint.layers[names[0]]

    def require_sizes(self, layer: dict[str, Any], *expected: int) -> None:
        """The number of experts, their inputs and their width."""
        if (found := (layer["experts"], layer["inputs"], layer["intermediate"])) != expected:
            raise self.error(layer["name"], f"it is {found}, but the engine makes it {expected}")

    def account_for(self, model: torch.nn.Module) -> None:
        """Refuses or reports the FP4 layers in it that stayed the engine's."""
        blocks = {_block_of(name) for name, _ in model.named_modules()}
        # Experts get no tensors, and the engine may not notice.
        for name in self.experts:
            if name not in self._placed and _block_of(name) in blocks:
                raise self.error(name, "the engine has them in a module that anyfp4 doesn't know")
        if expanded := [name for name in self._linear - self._tagged if _block_of(name) in blocks]:
            message = "Expanding %d FP4 matrices, such as %r: the engine keeps their layers"
            logging.getLogger("anyfp4").warning(message, len(expanded), min(expanded))

    def refuse_overrides(self, config: dict[str, Any]) -> None:
        if "quantization_config" in config:
            cause = "doesn't support overriding quantization_config: set ANYFP4_PRECISION"
            raise ValueError(f"anyfp4 {cause}")
        if self.experts:
            refuse_other_activation(config)

    def _stored_name(self, module: str) -> str | None:
        """The one in its block that ends most alike."""

        def likeness(name: str) -> int:
            return len(commonprefix([name.split(".")[::-1], module.split(".")[::-1]]))

        names = self._by_block[_block_of(module)]
        best = max(map(likeness, names), default=0)
        found = [name for name in names if likeness(name) == best]
        return found[0] if best > 0 and len(found) == 1 else None

    def rows_of(self, module: str, tags: torch.Tensor) -> list[tuple[str, Any]]:
        """Each run of rows from one matrix: its name, and a slice or their numbers."""
        tags, runs = tags.flatten().cpu(), []
        numbers, counts = (tags >> ROW_BITS).unique_consecutive(return_counts=True)
        if numbers.min() <= 0:
            raise self.error(module, "the checkpoint lacks some of its rows")
        # A cast to floats loses the rows' numbers.
        if numbers.max() > len(self._singles) or len(tags.unique()) < len(tags):
            raise self.error(module, "the engine computes with its weights while it loads them")
        for number, own in zip(numbers.tolist(), tags.split(counts.tolist()), strict=True):
            rows = (own - (number << ROW_BITS)).numpy()
            dense = bool((own.diff() == 1).all())
            name = self._singles[number - 1]["name"]
            runs.append((name, slice(rows[0], rows[-1] + 1) if dense else rows))
        return runs

    def has_cache_scales(self) -> bool:
        files = self.checkpoint.contents["files"].values()
        return any(CACHE_SCALE.search(name) for names in files for name in names)

    def tensors(self, dtype: torch.dtype = torch.float32) -> Named:
        """FP8 weights, and FP4 ones that no layer of ours takes, come as `dtype`."""
        contents = self.checkpoint.contents
        fp8 = {name for own in contents["fp8"] for name in (own["tensor"], *own["scales"])}
        for name, values in read_tensors(self.folder, contents["files"]):
            if name not in fp8 and not CACHE_SCALE.search(name):
                yield name, values
        for name in (own["tensor"] for own in contents["fp8"]):
            yield name, torch.from_numpy(self.checkpoint.dequantize(name)).to(dtype)
        for number, matrix in enumerate(self._singles, 1):
            if (name := matrix["name"]) in self._tagged:
                weight = self.checkpoint.weight(name)
                rows = torch.arange(weight.shape[0], device="cpu")
                yield f"{name}.weight", (number << ROW_BITS) + rows[:, None]
                if weight.bias is not None:
                    yield f"{name}.bias", torch.tensor(weight.bias[0])
            else:
                for key, values in dequantized(self.checkpoint, matrix):
                    yield key, values.to(dtype)
