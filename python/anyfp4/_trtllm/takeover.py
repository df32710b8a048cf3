"""Puts our layers into a model of TensorRT-LLM's, and proves them before it serves."""

from typing import Any

import torch
from tensorrt_llm._torch.modules.linear import Linear
from tensorrt_llm._torch.moe.fused_moe.configurable_moe import ConfigurableMoE

from .._source import Source
from .modules import Fp4Experts, Fp4Linear

# Of the result's norm. At a16 it is rounded to BF16, by at most 2^-8, as the intermediate, as an
# expert's output, as their sum and between ranks. Twice that allows for terms that cancel. Wrong
# rows, columns, experts or ranks are off by about the whole norm.
TOLERANCE = 2 * 4 * 2**-8


class Takeover:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._taken: dict[torch.nn.Module, Fp4Linear | Fp4Experts] = {}

    def take(self, model: Any) -> None:
        """While its weights are still on the meta device, where 16-bit ones cost nothing."""
        if (algorithm := model.model_config.quant_config.quant_algo) is not None:
            raise ValueError(f"anyfp4 can't run a model that TensorRT-LLM makes {algorithm} itself")
        for name, module in model.named_modules():
            if module in self._taken:  # A vision model's text part was built, and taken, before.
                continue
            # Subclasses multiply by the weight themselves. What another stage of the pipeline runs
            # has no parameters. It is tagged all the same, or it would be expanded for nothing.
            if type(module) is Linear and self._source.tag(name) and module._parameters:
                self._taken[module] = Fp4Linear(self._source, name, module)
            elif isinstance(module, ConfigurableMoE):
                described = self._source.experts_in(name)
                if described["op"] == "moe" and module.backend._parameters:
                    self._taken[module] = Fp4Experts(self._source, name, module, described)

    def finish(self, model: Any, precision: str | None) -> None:
        self._source.account_for(model)
        device, proven = next(model.parameters()).device, set()
        for layer in [self._taken[own] for own in model.modules() if own in self._taken]:
            if (kind := layer.name.rpartition(".")[2]) not in proven:
                # Quantized inputs would hide a mistake in their noise.
                layer.pack("a16", device)
                self._prove(layer, device)
                proven.add(kind)
            layer.pack(precision, device)

    def _prove(self, layer: Fp4Linear | Fp4Experts, device: torch.device) -> None:
        with torch.no_grad():
            found, expected = layer.outputs(device)
        error, norm = (found.cpu().float() - expected).norm(), expected.norm()
        if not error <= TOLERANCE * norm:
            raise RuntimeError(
                f"in TensorRT-LLM, {layer.name} is {error / norm:.0%} off the checkpoint's own "
                "layer. Please report this as a fault of anyfp4's"
            )
