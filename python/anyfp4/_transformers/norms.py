"""transformers spells an RMS norm in eight kernels. In a decode step they outlast our layers."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Forward = Callable[[torch.Tensor], torch.Tensor]


def fuse_norms(model: Any) -> None:
    """Many models have a formula of their own under that name, so each norm is tried first."""
    for norm in model.modules():
        is_plain = (
            type(norm).__name__.endswith("RMSNorm")
            and isinstance(getattr(norm, "variance_epsilon", None), float)
            and getattr(getattr(norm, "weight", None), "ndim", 0) == 1
            and len(inspect.signature(norm.forward).parameters) == 1
        )
        if is_plain and _agree(norm, fused := partial(_fused, norm, norm.forward)):
            norm.forward = fused


def _fused(norm: Any, original: Forward, x: torch.Tensor) -> torch.Tensor:
    """The weight stays apart, since most models round before they multiply by that."""
    weight = norm.weight
    if x.dtype != weight.dtype:
        return original(x)
    return weight * torch.nn.functional.rms_norm(x, x.shape[-1:], eps=norm.variance_epsilon)


@torch.no_grad()  # type: ignore[untyped-decorator]
def _agree(norm: Any, fused: Forward) -> bool:
    """The row leans, which shows norms of groups, and is small enough to show epsilon."""
    weight = norm.weight
    x = torch.linspace(-1, 3, len(weight), dtype=weight.dtype, device=weight.device)[None, None]
    x = x * norm.variance_epsilon**0.5
    # Sums in another order can move both roundings, and in FP32 the sums' own error shows.
    roundoff = max(2 * torch.finfo(weight.dtype).eps, 2**-18)
    theirs, ours = norm(x), fused(x)
    return bool(theirs.dtype == ours.dtype and torch.allclose(theirs, ours, roundoff, atol=0))
