"""What `a8` and `a4` cost a dense model, as KL divergence from its own predictions at `a16`.

No one GPU runs all of these, so torch rounds the operands as docs/precision.md describes, for every
layer and token. Sums are FP32, so a GPU's own accumulator is left out.
"""

import copy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import anyfp4
import anyfp4.nn
import torch
from quantization_loss import divergence, folder_and_tokens

Rounding = Callable[[torch.Tensor], torch.Tensor]
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def to_fp8(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def to_fp4(x: torch.Tensor) -> torch.Tensor:
    step = x.abs().clamp(1, 4).log2().floor().exp2() / 2
    return ((x / step).round() * step).clamp(-6, 6)


def unclipped(x: torch.Tensor, largest: float) -> torch.Tensor:
    """The least power of two that brings each row within `largest`."""
    return (x.abs().amax(-1, True).double() / largest).log2().ceil().clamp(-126).exp2().float()


def fp8(x: torch.Tensor) -> torch.Tensor:
    scale = unclipped(x, 448)
    return to_fp8(x / scale) * scale


def mxfp4(x: torch.Tensor) -> torch.Tensor:
    blocks = x.unflatten(-1, (-1, 32))
    scale = unclipped(blocks, 6)
    return (to_fp4(blocks / scale) * scale).flatten(-2)


def nvfp4(x: torch.Tensor) -> torch.Tensor:
    row = unclipped(x, 6 * 448)
    blocks = (x / row).unflatten(-1, (-1, 16))
    scale = to_fp8(blocks.abs().amax(-1, True) * (1 / 6))
    return (to_fp4((blocks * (1 / scale)).nan_to_num()) * scale).flatten(-2) * row


def with_fp8_weights(weight: anyfp4.Weight) -> torch.nn.Linear:
    """NVFP4's code x scale has up to six bits, and FP8 has four."""
    pairs = torch.stack([weight.codes & 15, weight.codes >> 4], -1).flatten(1).long()
    scales = weight.scales.view(torch.float8_e4m3fn).float()
    values = torch.cat([FP4, -FP4])[pairs] * scales.repeat_interleave(weight.block, 1)
    shift = (scales.amax(1, True).log2().floor().clamp(-9) - 5).exp2()
    linear = torch.nn.Linear(1, 1, bias=False)
    linear.weight.data = to_fp8(values / shift) * shift * weight.global_scale.item()
    if weight.bias is not None:
        linear.bias = torch.nn.Parameter(torch.tensor(weight.bias[0]))
    return linear


def round_input(rounding: Rounding, _: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return rounding(inputs[0])


def rounded(model: Any, format: str, rounding: Rounding) -> Any:
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, anyfp4.nn.MoE):
            sys.exit("an MoE rounds between its two GEMMs too, which this script can't")
        if isinstance(module, anyfp4.nn.Linear):
            if (format, rounding) == ("nvfp4", fp8):
                model.set_submodule(name, with_fp8_weights(module.layer.unpack()[0]))
            model.get_submodule(name).register_forward_pre_hook(partial(round_input, rounding))
    return model


def main() -> None:
    folder, tokens = folder_and_tokens(__doc__)
    for format, a4 in (("nvfp4", nvfp4), ("mxfp4", mxfp4)):
        with tempfile.TemporaryDirectory() as out, torch.no_grad():
            command = [sys.executable, "-m", "anyfp4", "quantize", folder, out]
            subprocess.run([*command, "--format", format], check=True, stdout=subprocess.DEVNULL)
            model = anyfp4.from_pretrained(out, "cpu", dtype=torch.float32)
            for precision, rounding in (("a8", fp8), ("a4", a4)):
                loss = divergence(model, rounded(model, format, rounding), tokens)
                print(f"{format} at {precision}: KL {loss:.4f} over {tokens.numel()} tokens")


if __name__ == "__main__":
    main()
