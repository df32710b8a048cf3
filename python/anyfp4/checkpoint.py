"""FP4 checkpoints on disk."""

import json
from collections.abc import Sequence
from os import PathLike
from typing import Any

from . import _native
from ._arguments import layer_options
from .layers import Linear, MoE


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
        return Linear._around(self._native.linear(names, options))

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
        return MoE._around(self._native.moe(name, options))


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
