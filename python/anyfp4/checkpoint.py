"""FP4 checkpoints on disk."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from os import PathLike
from typing import Any

import numpy as np

from . import _native
from ._arguments import layer_options
from ._arrays import Array
from ._hub import is_hub_id, outline_of
from ._storage import Storage
from .layers import Linear, MoE
from .weight import Weight


class Checkpoint:
    """A folder with config.json and safetensors files, which are mapped and read on demand.

    `layers` describes each layer by name; its "op" is "linear", "moe", or "other" if not FP4.
    A layer's `precision` defaults to what the checkpoint declares.
    """

    def __init__(self, folder: str | PathLike[str]) -> None:
        self._native = _native.open_checkpoint(folder)
        description = json.loads(self._native.describe())
        self.dialect: str = description["dialect"]
        self.layers: dict[str, dict[str, Any]] = {
            layer["name"]: layer for layer in description["layers"]
        }

    @cached_property
    def contents(self) -> dict[str, Any]:
        """Every FP4 matrix under "matrices", each file's other tensors under "files", and those of
        them that are FP8 weights under "fp8"."""
        contents: dict[str, Any] = json.loads(self._native.contents())
        return contents

    @cached_property
    def _fp8_shapes(self) -> dict[str, list[int]]:
        return {own["tensor"]: own["shape"] for own in self.contents["fp8"]}

    def weight(self, name: str) -> Weight:
        """One matrix, whose codes and scales are read-only views of the file."""
        *arguments, fp8, smoothing = self._native.weight(name)
        return Weight(*arguments, input_scale_fp8=fp8, pre_quant_scale=smoothing)

    def dequantize(self, name: str) -> Array:
        """One matrix as FP32, times its `pre_quant_scale`, for what isn't a linear layer. The name
        of a tensor of FP8 weights works too."""
        values = np.empty(self._fp8_shapes.get(name) or self.weight(name).shape, np.float32)
        self._native.dequantize(name, values.ctypes.data)
        return values

    def linear(
        self,
        name: str | Sequence[str],
        precision: str | None = None,
        device: object = None,
        *,
        workspace_limit: int | None = None,
        batch_invariant: bool = False,
    ) -> Linear:
        """Several names are fused along N. One expert's projection is a linear layer too."""
        names = [name] if isinstance(name, str) else list(name)
        options = layer_options(device, precision, None, workspace_limit, batch_invariant)
        return Linear._around(Storage.packed_by(partial(self._native.linear, names, options)))

    def moe(
        self,
        name: str,
        precision: str | None = None,
        device: object = None,
        *,
        workspace_limit: int | None = None,
        batch_invariant: bool = False,
        atomic_sum: bool = False,
    ) -> MoE:
        """The routed experts, with the model's activation. Router weights are the caller's."""
        options = layer_options(
            device, precision, None, workspace_limit, batch_invariant, atomic_sum
        )
        return MoE._around(Storage.packed_by(partial(self._native.moe, name, options)))


def plan(
    folder: str | PathLike[str],
    gpu: str | None = None,
    precision: str | None = None,
    tokens: int | None = None,
    tp: int = 1,
    ep: int = 1,
) -> dict[str, Any]:
    """What `anyfp4 plan --json` prints, for a folder or a hub id. It needs no weights or GPU."""
    if min(tp, ep) < 1 or (tokens is not None and tokens < 1):
        raise ValueError(f"tokens, tp and ep must be at least 1, not {tokens}, {tp} and {ep}")
    with outline_of(str(folder)) if is_hub_id(folder) else nullcontext(folder) as found:
        text = _native.plan_model(found, gpu, precision, tokens or 0, tp, ep)
    report: dict[str, Any] = json.loads(text)
    return report
