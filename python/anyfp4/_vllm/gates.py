"""A router's GEMM on our kernel, for decode batches.

cuBLAS takes a third as long over it as one token's experts take.
"""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from .._ops import logits_of_any_batch
from .parents import parent_of


class GateMethod(UnquantizedLinearMethod):  # type: ignore[misc]
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.anyfp4.router_logits(x, layer.weight, bias)
        # An op costs the host time, and in a prefill that barely keeps ahead of the GPU.
        return logits_of_any_batch(x, layer.weight, bias)


def take_beside(runner: Any) -> None:
    """The gate is the runner's own, or else its sibling."""
    holders = [own for own in (runner, parent_of(runner)) if own is not None]
    for gate in (child for holder in holders for child in holder.children()):
        if _is_plain(gate, runner.moe_config.in_dtype):
            gate.quant_method = GateMethod()


def _is_plain(gate: Any, dtype: torch.dtype) -> bool:
    """vLLM has quick kernels of its own for FP32 logits."""
    if type(gate) is not GateLinear or type(gate.quant_method) is not UnquantizedLinearMethod:
        return False
    alike = gate.weight.dtype == dtype and gate.out_dtype in (None, dtype)
    return bool(alike and dtype.itemsize == 2 and gate.input_size % 8 == 0)
