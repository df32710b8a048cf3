"""Checks and times fused routing, shared experts and activations beside separate calls."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import anyfp4
import torch
from measure import check, median_us, record
from weights import MOE_CASES, Tensor, Weights, cold

CALLS = 48
# An activation of degree two doubles the first GEMM's relative error, and the second adds its own.
GAIN = 3


def cell(what: str, case: str, tokens: int, ways: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Each way is a list of calls. "fused" and "apart" must give the same."""
    expected = ways["apart"][0]().float()
    out = torch.empty_like(expected)
    result = check(lambda: out.copy_(ways["fused"][0]()), out, expected, "a16", GAIN)
    times = {f"{way}_us": round(median_us(calls), 2) for way, calls in ways.items()}
    return {"what": what, "case": case, "tokens": tokens, **result, **times}


def mlp(hidden: int, width: int, activation: str, experts: int | None) -> dict[str, Any]:
    shapes = {"up": (width, hidden), "down": (hidden, width)}
    if activation != "relu2":
        shapes["gate"] = shapes["up"]
    return {role: Weights("nvfp4", *shape, experts).ours() for role, shape in shapes.items()}


def inputs(tokens: int, hidden: int) -> Tensor:
    # Weights are near 4, so this gives the activation values near 1.
    return torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda") / (4 * hidden**0.5)


def time_moe(case: str, batches: Sequence[int]) -> Iterator[dict[str, Any]]:
    hidden, width, experts, top_k, activation = MOE_CASES[case]
    routed, shared = mlp(hidden, width, activation, experts), mlp(hidden, width, activation, None)
    plain = anyfp4.MoE(**routed, activation=activation)
    both = anyfp4.MoE(**routed, activation=activation, shared=shared)
    parts = [shared[role] for role in ("gate", "up") if role in shared]
    first, down = anyfp4.Linear(parts, activation=activation), anyfp4.Linear(shared["down"])

    def route_first(x: Tensor, logits: Tensor) -> Tensor:
        return plain(x, *anyfp4.route(logits, top_k))

    def share_after(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return plain(x, ids, weights) + down(first(x))

    for tokens in batches:
        x = inputs(tokens, hidden)
        # Each call takes the experts after those of the one before, so that they come from memory.
        logits = torch.randn(tokens, experts, dtype=torch.bfloat16, device="cuda")
        order = logits[0].argsort(descending=True)
        turns = [logits[:, order].roll(turn * (top_k + 1), 1) for turn in range(CALLS)]
        routings = [anyfp4.route(own, top_k) for own in turns]
        ways = {
            "fused": [partial(plain.from_logits, x, own, top_k) for own in turns],
            "apart": [partial(route_first, x, own) for own in turns],
            "baseline": [partial(plain, x, *own) for own in routings],
        }
        yield cell("from_logits", case, tokens, ways)
        ways = {
            "fused": [partial(both, x, *own) for own in routings],
            "apart": [partial(share_after, x, *own) for own in routings],
            "baseline": [partial(plain, x, *anyfp4.route(own, top_k + 1)) for own in turns],
        }
        yield cell("shared", case, tokens, ways)


def time_linear(shape: str, batches: Sequence[int]) -> Iterator[dict[str, Any]]:
    rows, columns = map(int, shape.split("x"))
    weights = Weights("nvfp4", rows, columns)
    parts = [weights.ours(slice(rows // 2)), weights.ours(slice(rows // 2, None))]
    plain = [anyfp4.Linear(parts) for _ in cold(weights.codes)]
    gated = [anyfp4.Linear(parts, activation="swiglu") for _ in plain]

    def activate_after(layer: anyfp4.Linear, x: Tensor) -> Tensor:
        gate, up = layer(x).chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    repeats = -(-CALLS // len(plain))
    for tokens in batches:
        x = inputs(tokens, columns)
        ways = {
            "fused": [partial(layer, x) for layer in gated] * repeats,
            "apart": [partial(activate_after, layer, x) for layer in plain] * repeats,
            "baseline": [partial(layer, x) for layer in plain] * repeats,
        }
        yield cell("activation", shape, tokens, ways)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the CSV to write")
    parser.add_argument("--moe", nargs="*", default=list(MOE_CASES), choices=list(MOE_CASES))
    parser.add_argument("--linear", nargs="*", default=["24576x4096"], metavar="NxK")
    parser.add_argument("--tokens", nargs="+", default=[1, 16, 1024], type=int)
    arguments = parser.parse_args()

    runs = [time_moe(case, arguments.tokens) for case in arguments.moe]
    runs += [time_linear(shape, arguments.tokens) for shape in arguments.linear]
    return record((own for run in runs for own in run), arguments.out)


if __name__ == "__main__":
    raise SystemExit(main())
