"""The C++ program, which the package carries."""

import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from .layers import Linear, MoE

PROGRAM = Path(__file__).parent / "anyfp4"
PREFILL = 4096

_Layer = TypeVar("_Layer", Linear, MoE)
_tuned: set[str] = set()


def printable(text: str) -> str:
    """What a model or a file says must not drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def admitted(make: Callable[[], _Layer], top_k: int) -> _Layer:
    """Runs `anyfp4 tune` if that would give the layer other kernels, and then makes it again."""
    layer = make()
    chosen = layer.plan(PREFILL, top_k) if isinstance(layer, MoE) else layer.plan(PREFILL)
    if chosen.kernel == chosen.kernel_after_tune or layer.device in _tuned:
        return layer
    device = layer.device
    del layer  # Otherwise both would be in memory at once.
    _tune(device)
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
