"""A folder's tensors for an engine. The library says which there are, and in which file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from . import _native
from ._native import CheckpointError
from .checkpoint import Checkpoint

Files = dict[str, list[str]]
Named = Iterator[tuple[str, torch.Tensor]]


def list_tensors(folder: Path) -> Files:
    files: Files = json.loads(_native.list_tensors(folder))["files"]
    return files


def read_tensors(folder: Path, files: Files) -> Named:
    for file, names in files.items():
        try:
            with safe_open(folder / file, "pt") as opened:
                yield from ((name, opened.get_tensor(name)) for name in names)
        except SafetensorError as error:
            raise CheckpointError(f"{folder / file}: {error}") from error


def printable_only(tensors: Named) -> dict[str, torch.Tensor]:
    """No model has a name with control codes, and transformers would print them in its report."""
    return {name: values for name, values in tensors if name.isprintable()}


def dequantized(checkpoint: Checkpoint, matrix: dict[str, Any]) -> Named:
    """The tensors that a module would have if it weren't FP4."""
    name = matrix["name"]
    values = torch.from_numpy(checkpoint.dequantize(name))
    yield f"{name}.weight", values.view(matrix.get("shape", values.shape))
    if (bias := checkpoint.weight(name).bias) is not None:
        yield f"{name}.bias", torch.tensor(bias[0])


def require_loadable(folder: Path, layer: dict[str, Any]) -> None:
    """An engine would cast any other format to its own dtype, and leave out the scales."""
    if layer["op"] == "other" and layer["format"] not in ("BF16", "F16", "F32", "I64", "F8_E4M3"):
        cause = f"such a layer can't be loaded from {layer['format']}"
        raise CheckpointError(f"{folder}: {layer['name']}: {cause}")
