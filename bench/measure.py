"""Checking, timing and recording, for the benchmarks of single layers."""

import csv
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from weights import Tensor

Call = Callable[[], object]

BUDGET_US = 30000

# An output sums thousands of terms that are each off by less than the unit roundoff, in either
# direction, so its error has a deviation under that share of the outputs' RMS. Rounding it to BF16
# then costs a share of its own size, once for each part of K where a library adds those in BF16.
ROUNDOFF = {"a16": 2**-8, "a8": 2**-4}
DEVIATIONS = 8
MOST_ROUNDINGS = 8


def check(
    call: Call, out: Tensor, expected: Tensor, precision: str, gain: int = 1
) -> dict[str, Any]:
    """`gain` is the layer's error as a multiple of one GEMM's."""
    out.fill_(torch.nan)
    call()
    size = expected.norm()
    tolerance = expected.abs().mul_(MOST_ROUNDINGS * ROUNDOFF["a16"])
    tolerance += gain * DEVIATIONS * ROUNDOFF[precision] * size / expected.numel() ** 0.5
    error = (out - expected).abs_()
    return {
        "passed": bool((error <= tolerance).all()),
        "rms_error": round(float(error.norm() / size), 4),
    }


def rest_before(tokens: int) -> None:
    """So that no library starts on a card that the one before it left at its power limit."""
    time.sleep(0.1 if tokens >= 1024 else 0)


def median_us(calls: Sequence[Call]) -> float:
    # torch keeps what earlier graphs allocated, and can't give it back during a capture.
    torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()

    def replay_us() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    replays = min(max(int(BUDGET_US / replay_us()), 3), 101)
    return statistics.median(replay_us() for _ in range(replays)) / len(calls)


def after_norm_us(calls: Sequence[Call], x: Tensor) -> float:
    """As in a model, each call follows another library's kernel, whose time is left out."""
    gain = x.new_ones(x.shape[-1])
    norm = partial(torch.nn.functional.rms_norm, x, gain.shape, gain)
    in_turn = [step for call in calls for step in (norm, call)]
    return 2 * median_us(in_turn) - median_us([norm] * len(calls))


def record(cells: Iterable[dict[str, Any]], out: Path, peers: Sequence[str] = ()) -> int:
    """Prints each cell as it comes, writes them all as a CSV, and returns the exit status."""
    torch.manual_seed(0)
    versions = (f"{name} {version(name)}" for name in ("torch", *peers))
    print(torch.cuda.get_device_name(), *versions, sep=", ")
    rows = []
    for cell in cells:
        print(*cell.values(), flush=True)
        rows.append(cell)
    with out.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return 0 if all(row["passed"] for row in rows) else 1
