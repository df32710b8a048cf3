"""Times every kernel that can run a linear layer, to see how far the planner is from the best."""

import argparse
from functools import partial
from statistics import mean

import anyfp4
import torch
from measure import median_us
from weights import Weights, cold

SHAPES = ("9216x3072", "5120x13824")
BATCHES = sorted({round(4096 ** (step / 28)) for step in range(29)})
TOO_SLOW = "sm80_scalar"


def time_kernels(layers: list[anyfp4.Linear], tokens: int) -> dict[str, float]:
    first = layers[0]
    x = torch.randn(tokens, first.inputs, dtype=torch.bfloat16, device="cuda")
    out = x.new_empty(tokens, first.outputs)
    workspace = x.new_empty(first.workspace_bytes(tokens), dtype=torch.uint8)
    count = int(min(max(2.5e11 / (tokens * first.inputs * first.outputs), 2), 64))
    plan = first.plan(tokens)
    times = {}
    for kernel in sorted({plan.kernel, *plan.rejected} - {TOO_SLOW}):
        try:
            first.plan(tokens, kernel=kernel)
        except ValueError:
            continue
        calls = [
            partial(layers[turn % len(layers)], x, out=out, workspace=workspace, kernel=kernel)
            for turn in range(count)
        ]
        calls[0]()
        times[kernel] = median_us(calls)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--linear", nargs="+", default=SHAPES, metavar="NxK")
    losses = []
    for shape in parser.parse_args().linear:
        rows, columns = map(int, shape.split("x"))
        weights = Weights("nvfp4", rows, columns)
        weight = anyfp4.Weight(weights.format, weights.codes, weights.scales)
        layers = [anyfp4.Linear(weight, "a8") for _ in cold(weights.codes)]
        planners = {"a16": anyfp4.Linear(weight, "a16"), "a8": layers[0]}
        for tokens in BATCHES:
            times = time_kernels(layers, tokens)
            at_16_bits = [k for k in times if layers[0].plan(tokens, kernel=k).precision == "a16"]
            for precision, layer in planners.items():
                chosen = layer.plan(tokens).kernel
                best = min(at_16_bits if precision == "a16" else times, key=times.__getitem__)
                losses.append(times[chosen] / times[best] - 1)
                print(shape, tokens, precision, chosen, f"{times[chosen]:.1f} us,", end=" ")
                print(f"{losses[-1]:.1%} over {best}", flush=True)
    print(f"{mean(losses):.1%} slower than the best on average, and {max(losses):.0%} at worst.")
    print(f"Over 5% in {sum(loss > 0.05 for loss in losses)} of {len(losses)} cases.")


if __name__ == "__main__":
    main()
