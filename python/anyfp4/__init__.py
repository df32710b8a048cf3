"""FP4 linear and mixture-of-experts layers on any NVIDIA GPU or a CPU."""

from os import PathLike
from typing import Any

from ._native import CheckpointError
from ._native import version as __version__
from .checkpoint import Checkpoint, plan
from .layers import Linear, MoE, Plan
from .routing import route, router_logits
from .weight import Weight

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Linear",
    "MoE",
    "Plan",
    "Weight",
    "__version__",
    "enable_transformers",
    "from_pretrained",
    "plan",
    "route",
    "router_logits",
]


def from_pretrained(
    model: str | PathLike[str], device: object = None, precision: str | None = None, **options: Any
) -> Any:
    """A transformers model from an FP4 checkpoint's folder or hub id, with our layers in it.

    `precision` defaults to what each layer declares. Other options, such as `dtype`, `revision` or
    `device_map`, are transformers' own.
    """
    from .pretrained import load

    return load(model, device, precision, **options)


def enable_transformers() -> None:
    """From now on transformers' own classes, and `pipeline`, load FP4 checkpoints with our layers.

    Other checkpoints load as they did.
    """
    from ._transformers.takeover import enable

    enable()
