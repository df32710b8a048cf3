"""The C++ program, which the package carries."""

import subprocess
import sys
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import TypeVar

from .checkpoint import plan
from .layers import Linear, MoE

PROGRAM = Path(__file__).parent / "anyfp4"
PREFILL = 4096

_Layer = TypeVar("_Layer", Linear, MoE)
_tuned: set[str] = set()


def admit_native_kernels(folder: str | PathLike[str], device: str, precision: str | None) -> None:
    """Runs `anyfp4 tune` if that would give the model other kernels. `device` must be current."""
    plans = [own for layer in plan(folder, precision=precision)["layers"] for own in layer["plans"]]
    if any(own["kernel"] != own["kernel_after_tune"] for own in plans):
        _tune(device)


def admitted(make: Callable[[], _Layer], top_k: int) -> _Layer:
    """Likewise for one layer, which is made again if that ran."""
    layer = make()
    chosen = layer.plan(PREFILL, top_k) if isinstance(layer, MoE) else layer.plan(PREFILL)
    if chosen.kernel == chosen.kernel_after_tune or layer.device in _tuned:
        return layer
    _tune(layer.device)
    return make()


def _tune(device: str) -> None:
    if device in _tuned:
        return
    _tuned.add(device)
    print(f"anyfp4: checking the native kernels on {device}, once", file=sys.stderr)
    # A failure is no reason not to load: the portable kernels remain, and the report says why.
    result = subprocess.run(
        [PROGRAM, "tune", "--device", device], stdout=subprocess.PIPE, text=True
    )
    if result.returncode != 0:
        print(result.stdout, file=sys.stderr)
