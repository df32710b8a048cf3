"""FP4 linear and mixture-of-experts layers on any NVIDIA GPU or a CPU."""

from ._native import CheckpointError
from ._native import version as __version__
from .checkpoint import Checkpoint, plan
from .layers import Linear, MoE, Plan
from .routing import route
from .weight import Weight

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Linear",
    "MoE",
    "Plan",
    "Weight",
    "__version__",
    "plan",
    "route",
]
