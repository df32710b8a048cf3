"""What the adapters for serving engines share: a rank's part of a layer, and its precision."""

import os
import re
from collections.abc import Iterable, Sequence
from math import inf
from typing import Any

import numpy as np

from .checkpoint import Checkpoint
from .weight import FLOATS, Weight

SHAPES_EXPERTS = re.compile(r"(^|_)(act|activation|swiglu|situ|(?<!step_)limit)(_(?!dropout)|$)")
STRAY_BIAS = "the checkpoint has a bias for it, but config.json gives it none"


def asked_precision() -> str | None:
    precision = os.environ.get("ANYFP4_PRECISION") or None
    if precision not in (None, "a16", "a8", "a4"):
        raise ValueError(f"ANYFP4_PRECISION is {precision!r}: use a16, a8 or a4")
    return precision


def asks_for_atomic_sum() -> bool:
    asked = os.environ.get("ANYFP4_ATOMIC_SUM") or "0"
    if asked not in ("0", "1"):
        raise ValueError(f"ANYFP4_ATOMIC_SUM is {asked!r}: use 0 or 1")
    return asked == "1"


def most_bits(precisions: Iterable[str]) -> str:
    return max(precisions, key=lambda name: int(name[1:]))


def activation_of(layer: dict[str, Any]) -> dict[str, Any]:
    """The options of `anyfp4.MoE`, from an entry of `Checkpoint.layers`."""
    constants = ("alpha", "limit", "beta", "linear_beta")
    given = {key: layer[key] or inf for key in constants if key in layer}
    return {"activation": layer["activation"], **given}


def override_error(key: str) -> ValueError:
    return ValueError(f"{key} can't be overridden for FP4 experts: edit config.json instead")


def refuse_other_activation(overrides: dict[str, Any]) -> None:
    """The library reads the experts' activation from the file, and so wouldn't see these."""
    for key in (*overrides, *(overrides.get("text_config") or ())):
        if SHAPES_EXPERTS.search(key):
            raise override_error(key)


def biased_layers(checkpoint: Checkpoint) -> set[str]:
    """Engines pass over a bias that their model has no place for, which is right only for zeros."""
    names: set[str] = set()
    for matrix in checkpoint.contents["matrices"]:
        name = matrix.get("layer", matrix["name"])
        if "bias" in matrix and name not in names and checkpoint.weight(matrix["name"]).bias.any():
            names.add(name)
    return names


def whole_blocks_around(start: int, end: int, block: int) -> tuple[slice, tuple[int, int]]:
    """A linear layer's columns for a rank, and the zeros that its input needs before and after for
    those that are its neighbours'."""
    padding = start % block, -end % block
    return slice(start - padding[0], end + padding[1]), padding


def share_of_experts(width: int, block: int, ranks: int, rank: int) -> slice:
    """Each expert's width is dealt in whole blocks, so the last ranks get fewer, or none."""
    share = -(-width // (block * ranks)) * block
    return slice(min(rank * share, width), min((rank + 1) * share, width))


def part_of(weight: Weight, rows: Any, columns: slice, with_bias: bool) -> Weight:
    """Of one matrix. `columns` are whole blocks."""
    first, last, _ = columns.indices(weight.shape[1])
    smoothing = weight.pre_quant_scale
    return Weight(
        weight.format,
        weight.codes[rows, first // 2 : last // 2],
        weight.scales[rows, first // weight.block : last // weight.block],
        weight.global_scale,
        weight.input_scale,
        weight.bias[:, rows] if with_bias and weight.bias is not None else None,
        input_scale_fp8=weight.input_scale_fp8,
        pre_quant_scale=None if smoothing is None else smoothing[:, columns],
    )


def stack_of(experts: Sequence[Weight]) -> Weight:
    def joined(name: str) -> Any:
        values = [getattr(own, name) for own in experts]
        if all(own is None for own in values):
            return None
        # Only an input scale can be missing, and 0 says that calibration missed it.
        return np.concatenate([np.zeros(1) if own is None else own for own in values])

    return Weight(
        experts[0].format,
        np.stack([own.codes for own in experts]),
        np.stack([own.scales for own in experts]),
        **{name: joined(name) for name in FLOATS},
    )
