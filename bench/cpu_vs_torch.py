"""Times one token through 4096x4096 on the CPU, against torch's FP32 matmul on the same threads."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import anyfp4
import torch

SIZE = 4096
COLD_BYTES = 256 << 20


def median_us(calls: Sequence[Callable[[], object]]) -> float:
    samples = []
    for _ in range(15):
        start = time.perf_counter()
        for call in calls:
            call()
        samples.append((time.perf_counter() - start) / len(calls) * 1e6)
    return statistics.median(samples)


def main() -> None:
    # Each side goes through enough copies of its weights that they come from memory.
    x = torch.randn(1, SIZE)
    dense = [torch.randn(SIZE, SIZE) for _ in range(COLD_BYTES // (4 * SIZE * SIZE))]
    torch_us = median_us([partial(torch.nn.functional.linear, x, weight) for weight in dense])
    print(f"{torch.get_num_threads()} threads; torch FP32: {torch_us:.0f} us")

    codes = torch.randint(256, (SIZE, SIZE // 2), dtype=torch.uint8)
    for name, block, one in (("nvfp4", 16, 0x38), ("mxfp4", 32, 127)):
        scales = torch.randint(one - 3, one + 3, (SIZE, SIZE // block), dtype=torch.uint8)
        weight = anyfp4.Weight(name, codes, scales)
        layers = [anyfp4.Linear(weight, device="cpu") for _ in range(COLD_BYTES // codes.nbytes)]
        us = median_us([partial(layer, x) for layer in layers])
        print(f"{name}: {us:.0f} us, {torch_us / us:.1f} times as fast")


if __name__ == "__main__":
    main()
