"""Times what an eager call of a module costs the host, at one token, beside torch's own Linear."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import anyfp4.nn
import torch
from weights import MOE_CASES, Weights

# Too few to fill the driver's queue, which would make the host wait for the GPU.
CALLS = 200
ROUNDS = 50


def host_us(call: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append(1e6 * (time.perf_counter() - start) / CALLS)
    return statistics.median(times)


def calls() -> dict[str, Callable[[], object]]:
    hidden, width, experts, top_k, activation = MOE_CASES["qwen3-30b"]
    shapes = (width, hidden), (width, hidden), (hidden, width)
    gate, up, down = (Weights("nvfp4", *shape, experts).ours() for shape in shapes)
    moe: Any = anyfp4.nn.MoE(anyfp4.MoE(gate, up, down, activation, "a8"))
    linear: Any = anyfp4.nn.Linear(anyfp4.Linear(Weights("nvfp4", 4096, hidden).ours(), "a8"))
    plain = torch.nn.Linear(hidden, 4096, bias=False, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(1, hidden, dtype=torch.bfloat16, device="cuda")
    routing = anyfp4.route(torch.randn(1, experts, device="cuda"), top_k)
    return {
        "torch.nn.Linear": partial(plain, x),
        "anyfp4.nn.Linear": partial(linear, x),
        "anyfp4.nn.MoE": partial(moe, x, *routing),
    }


if __name__ == "__main__":
    with torch.no_grad():
        for name, module in calls().items():
            print(f"{name}: {host_us(module):.1f} µs")
