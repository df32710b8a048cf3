"""The C++ program, which the package carries."""

import subprocess
import sys
from functools import cache
from os import PathLike
from pathlib import Path

from .checkpoint import plan

PROGRAM = Path(__file__).parent / "anyfp4"


def admit_native_kernels(folder: str | PathLike[str], device: str, precision: str | None) -> None:
    """Runs `anyfp4 tune` if that would give the model other kernels. `device` must be current."""
    plans = [own for layer in plan(folder, precision=precision)["layers"] for own in layer["plans"]]
    if any(own["kernel"] != own["kernel_after_tune"] for own in plans):
        _tune(device)


@cache
def _tune(device: str) -> None:
    print(f"anyfp4: checking the native kernels on {device}, once", file=sys.stderr)
    # A failure is no reason not to load: the portable kernels remain, and the report says why.
    result = subprocess.run(
        [PROGRAM, "tune", "--device", device], stdout=subprocess.PIPE, text=True
    )
    if result.returncode != 0:
        print(result.stdout, file=sys.stderr)
