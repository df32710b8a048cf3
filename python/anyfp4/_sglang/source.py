"""A checkpoint as SGLang's models are given it.

They get none of an FP4 layer's tensors, and so need know no dialect. A linear layer's weight is a
column of *tags* instead, one for each row. The model renames, fuses and shards those as it would
the rows, and the tags that arrive say which rows to pack, straight from the files.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from os.path import commonprefix
from pathlib import Path
from typing import Any

import torch

from .._engines import biased_layers
from .._native import CheckpointError
from .._tensors import Named, dequantized, read_tensors, require_loadable
from ..checkpoint import Checkpoint

ROW_BITS = 32  # of a tag. Above them is its matrix's number, from 1.
CACHE_SCALE = re.compile(r"\.[kv]_(scale|bias)$")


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

    def tag(self, modules: list[str]) -> bool:
        """False, and no tags, unless all of a layer's parts are FP4."""
        names = [self._stored_name(module) for module in modules]
        if not self._linear.issuperset(names):
            return False
        self._tagged.update(map(str, names))
        return True

    def experts_in(self, module: str) -> dict[str, Any]:
        """The entry of `Checkpoint.layers`, whether they are FP4 or not."""
        names = [own for own in self._by_block[_block_of(module)] if own.endswith(".experts")]
        if len(names) != 1:
            raise CheckpointError(
                f"{self.folder}: it has {len(names)} layers for SGLang's {module}"
            )
        return self.checkpoint.layers[names[0]]

    def _stored_name(self, module: str) -> str | None:
        """The one in its block that ends most alike."""

        def likeness(name: str) -> int:
            return len(commonprefix([name.split(".")[::-1], module.split(".")[::-1]]))

        names = self._by_block[_block_of(module)]
        best = max(map(likeness, names), default=0)
        found = [name for name in names if likeness(name) == best]
        return found[0] if best > 0 and len(found) == 1 else None

    def rows_of(self, tags: torch.Tensor) -> Iterator[tuple[str, Any]]:
        """Each run of rows from one matrix: its name, and a slice or their numbers."""
        numbers, counts = (tags >> ROW_BITS).unique_consecutive(return_counts=True)
        for number, own in zip(numbers.tolist(), tags.split(counts.tolist()), strict=True):
            rows = (own - (number << ROW_BITS)).numpy()
            dense = bool((own.diff() == 1).all())
            yield self._singles[number - 1]["name"], slice(rows[0], rows[-1] + 1) if dense else rows

    def has_cache_scales(self) -> bool:
        files = self.checkpoint.contents["files"].values()
        return any(CACHE_SCALE.search(name) for names in files for name in names)

    def tensors(self) -> Named:
        """FP8 weights, and FP4 ones that no layer of ours takes, come in floats."""
        contents = self.checkpoint.contents
        fp8 = {name for own in contents["fp8"] for name in (own["tensor"], *own["scales"])}
        for name, values in read_tensors(self.folder, contents["files"]):
            if name not in fp8 and not CACHE_SCALE.search(name):
                yield name, values
        for name in (own["tensor"] for own in contents["fp8"]):
            yield name, torch.from_numpy(self.checkpoint.dequantize(name))
        for number, matrix in enumerate(self._singles, 1):
            if (name := matrix["name"]) in self._tagged:
                weight = self.checkpoint.weight(name)
                rows = torch.arange(weight.shape[0], device="cpu")
                yield f"{name}.weight", (number << ROW_BITS) + rows[:, None]
                if weight.bias is not None:
                    yield f"{name}.bias", torch.tensor(weight.bias[0])
            else:
                yield from dequantized(self.checkpoint, matrix)
