"""Random FP4 weights on the GPU, for the benchmarks."""

from functools import partial
from typing import TypeAlias

import anyfp4
import torch

Tensor: TypeAlias = torch.Tensor

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
COLD_BYTES = 256 << 20

# H, I, experts, top-k and activation
MOE_CASES = {
    "qwen3-30b": (2048, 768, 128, 8, "swiglu"),
    "qwen3-next": (2048, 512, 512, 10, "swiglu"),
    "gpt-oss-120b": (2880, 2880, 128, 4, "swiglu"),
    "nemotron3": (1024, 2688, 512, 22, "relu2"),
}


class Weights:
    """Random codes, and scales between 1/4 and 4."""

    def __init__(self, format: str, rows: int, columns: int, experts: int | None = None) -> None:
        self.format, self.rows, self.columns, self.experts = format, rows, columns, experts
        self.block, low, high, dtype = {
            "nvfp4": (16, 0x28, 0x48, torch.float8_e4m3fn),
            "mxfp4": (32, 125, 129, torch.float8_e8m0fnu),
        }[format]
        random_bytes = partial(torch.randint, dtype=torch.uint8, device="cuda")
        leading = (rows,) if experts is None else (experts, rows)
        self.codes = random_bytes(256, (*leading, columns // 2))
        self.scales = random_bytes(low, high, (*leading, columns // self.block)).view(dtype)

    def dequantize(self, part: slice = slice(None)) -> Tensor:
        """`part` is of the first dimension."""
        codes, scales = self.codes[part], self.scales[part].float()
        codes = torch.stack((codes & 15, codes >> 4), -1).view(*scales.shape, self.block)
        values = torch.tensor(E2M1, device="cuda")[codes.int()]
        return (values * scales[..., None]).flatten(-2)

    def ours(self, rows: slice = slice(None)) -> anyfp4.Weight:
        return anyfp4.Weight(self.format, self.codes[..., rows, :], self.scales[..., rows, :])


def cold(weight: Tensor) -> range:
    """Enough copies that going through them leaves none in cache."""
    return range(-(-COLD_BYTES // weight.nbytes))
