"""FP4 checkpoints on disk."""

import json
from collections.abc import Sequence
from functools import cached_property, partial
from os import PathLike
from typing import Any

import numpy as np

from . import _native
from ._arguments import layer_options
from ._arrays import Array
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
        """Every FP4 matrix under "matrices", and each file's other tensors under "files"."""
        contents: dict[str, Any] = json.loads(self._native.contents())
        return contents

    def weight(self, name: str) -> Weight:
        """One matrix, whose codes and scales are read-only views of the file."""
        *arguments, fp8, smoothing = self._native.weight(name)
        return Weight(*arguments, input_scale_fp8=fp8, pre_quant_scale=smoothing)

    def dequantize(self, name: str) -> Array:
        """One matrix as FP32, times its `pre_quant_scale`, for what isn't a linear layer."""
        values = np.empty(self.weight(name).shape, np.float32)
        self._native.dequantize(name, values.ctypes.data)
        return values

    def linear(
        self,
        name: str | Sequence[str],
        precision: str | None = None,
        device: object = None,
        *,
        workspace_limit: int | None = None,
    ) -> Linear:
        """Several names are fused along N. One expert's projection is a linear layer too."""
        names = [name] if isinstance(name, str) else list(name)
        options = layer_options(device, precision, None, workspace_limit)
        return Linear._around(Storage.packed_by(partial(self._native.linear, names, options)))

    def moe(
        self,
        name: str,
        precision: str | None = None,
        device: object = None,
        *,
        workspace_limit: int | None = None,
    ) -> MoE:
        """The routed experts, with the model's activation. Router weights are the caller's."""
        options = layer_options(device, precision, None, workspace_limit)
        return MoE._around(Storage.packed_by(partial(self._native.moe, name, options)))


def plan(
    folder: str | PathLike[str],
    gpu: str | None = None,
    precision: str | None = None,
    tokens: int | None = None,
    tp: int = 1,
) -> dict[str, Any]:
    """What `anyfp4 plan --json` prints. It needs only the config files, and no GPU."""
    if tp < 1 or (tokens is not None and tokens < 1):
        raise ValueError(f"tokens and tp must be at least 1, not {tokens} and {tp}")
    report: dict[str, Any] = json.loads(_native.plan_model(folder, gpu, precision, tokens or 0, tp))
    return report
