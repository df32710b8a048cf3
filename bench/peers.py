"""Checks and times linear layers of anyfp4, cuBLAS and Humming in one run, and writes a CSV."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import contestants
import torch
from measure import after_norm_us, check, median_us, record, rest_before
from weights import Weights

SHAPES = ("4096x4096", "6144x4096", "24576x4096", "4096x12288", "57344x8192")
BATCHES = (1, 16, 64, 256, 1024, 8192)
MOST_AFTER_NORM = 16  # tokens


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
            calls *= int(-(-wanted // len(calls)))
            result = check(calls[0], out, expected, entrant.precision)
            rest_before(tokens)
            yield {
                "case": shape,
                "format": format,
                "precision": entrant.precision,
                "tokens": tokens,
                "library": entrant.name,
                **result,
                "us": round(median_us(calls), 2),
                "after_norm_us": (
                    round(after_norm_us(calls, x), 2) if tokens <= MOST_AFTER_NORM else ""
                ),
            }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the CSV to write")
    parser.add_argument("--linear", nargs="+", default=SHAPES, metavar="NxK")
    parser.add_argument("--tokens", nargs="+", default=BATCHES, type=int)
    arguments = parser.parse_args()

    cells = (
        cell
        for shape in arguments.linear
        for format in ("nvfp4", "mxfp4")
        for cell in time_shape(shape, format, arguments.tokens)
    )
    return record(cells, arguments.out, ["humming-kernels"])


if __name__ == "__main__":
    raise SystemExit(main())
