"""Checks and times linear layers of anyfp4, cuBLAS and Humming in one run, and writes a CSV."""

import argparse
import csv
import statistics
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import contestants
import torch
from contestants import Call, Tensor, Weights

SHAPES = ("4096x4096", "6144x4096", "24576x4096", "4096x12288", "57344x8192")
BATCHES = (1, 16, 64, 256, 1024, 8192)
BUDGET_US = 30000

# An output sums thousands of terms that are each off by less than the unit roundoff, in either
# direction, so its error has a deviation under that share of the outputs' RMS. Rounding it to BF16
# then costs a share of its own size, once for each part of K where a library adds those in BF16.
ROUNDOFF = {"a16": 2**-8, "a8": 2**-4}
DEVIATIONS = 8
MOST_ROUNDINGS = 8


def check(call: Call, out: Tensor, expected: Tensor, precision: str) -> dict[str, Any]:
    out.fill_(torch.nan)
    call()
    size = expected.norm()
    tolerance = expected.abs().mul_(MOST_ROUNDINGS * ROUNDOFF["a16"])
    tolerance += DEVIATIONS * ROUNDOFF[precision] * size / expected.numel() ** 0.5
    error = (out - expected).abs_()
    return {
        "passed": bool((error <= tolerance).all()),
        "rms_error": round(float(error.norm() / size), 4),
    }


def median_us(calls: Sequence[Call]) -> float:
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


def time_shape(shape: str, format: str, batches: Sequence[int]) -> Iterator[dict[str, Any]]:
    rows, columns = map(int, shape.split("x"))
    weights = Weights(format, rows, columns)
    dense = weights.dequantize()
    entrants = contestants.all_for(weights, dense, batches)
    for tokens in batches:
        x = torch.randn(tokens, columns, dtype=torch.bfloat16, device="cuda")
        out = x.new_empty(tokens, rows)
        expected = x.float() @ dense.T
        # About a millisecond of an H100, so that starting the graph doesn't count.
        wanted = min(max(min(3e9 / weights.codes.nbytes, 2.5e11 / tokens / dense.numel()), 2), 256)
        for entrant in entrants:
            calls = entrant.bind(x, out)
            yield {
                "case": shape,
                "format": format,
                "precision": entrant.precision,
                "tokens": tokens,
                "library": entrant.name,
                **check(calls[0], out, expected, entrant.precision),
                "us": round(median_us(calls * int(-(-wanted // len(calls)))), 2),
            }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the CSV to write")
    parser.add_argument("--linear", nargs="+", default=SHAPES, metavar="NxK")
    parser.add_argument("--tokens", nargs="+", default=BATCHES, type=int)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__},", end=" ")
    print(f"humming-kernels {version('humming-kernels')}")
    cells = []
    for shape in arguments.linear:
        for format in ("nvfp4", "mxfp4"):
            for cell in time_shape(shape, format, arguments.tokens):
                print(*cell.values(), flush=True)
                cells.append(cell)
    with arguments.out.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(cells[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(cells)
    return 0 if all(cell["passed"] for cell in cells) else 1


if __name__ == "__main__":
    raise SystemExit(main())
