"""Checks and times MoE layers of anyfp4, Humming and torch._grouped_mm in one run; writes a CSV."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import moe_contestants
import torch
from measure import check, median_us, record, rest_before
from moe_contestants import Experts
from weights import MOE_CASES

BATCHES = (1, 16, 128, 1024, 8192)

# An activation of degree two doubles the first GEMM's relative error, and the second adds its own.
GAIN = 3


def time_case(case: str, format: str, batches: Sequence[int]) -> Iterator[dict[str, Any]]:
    hidden, width, count, top_k, activation = MOE_CASES[case]
    experts = Experts(format, hidden, width, count, activation)
    entrants = moe_contestants.all_for(experts, [tokens * top_k for tokens in batches])
    expert_bytes = (experts.up.codes.nbytes + experts.down.codes.nbytes) // count
    for tokens in batches:
        # Weights are near 4, so this gives the activation values near 1.
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda") / (4 * hidden**0.5)
        weights, ids = torch.rand(tokens, count, device="cuda").topk(top_k)
        # Each call has the same routing, on the experts that have rested longest.
        touched, ranks = ids.unique(return_inverse=True)
        calls = min(3e9 / (len(touched) * expert_bytes), 1.25e11 / ids.numel() / expert_bytes)
        routings = [
            ((ranks + turn * len(touched)) % count).int()
            for turn in range(int(min(max(calls, 2), 64)))
        ]
        out = torch.empty_like(x)
        expected = experts.reference(x, routings[0], weights)
        for entrant in entrants:
            bound = [entrant.bind(x, routing, weights, out) for routing in routings]
            result = check(bound[0], out, expected, entrant.precision, GAIN)
            rest_before(tokens)
            yield {
                "case": case,
                "format": format,
                "precision": entrant.precision,
                "tokens": tokens,
                "library": entrant.name,
                **result,
                "us": round(median_us(bound), 2),
            }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the CSV to write")
    parser.add_argument("--moe", nargs="+", default=list(MOE_CASES), choices=list(MOE_CASES))
    parser.add_argument("--tokens", nargs="+", default=BATCHES, type=int)
    arguments = parser.parse_args()

    cells = (
        cell
        for case in arguments.moe
        for format in ("nvfp4", "mxfp4")
        for cell in time_case(case, format, arguments.tokens)
    )
    return record(cells, arguments.out, ["humming-kernels"])


if __name__ == "__main__":
    raise SystemExit(main())
