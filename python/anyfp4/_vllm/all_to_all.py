"""Our experts as one of vLLM's modular kernels, between a back end's dispatch and its combine.

Tokens travel at 16 bits, and a layer rounds them itself if its precision allows.
"""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from ..layers import MoE
from .options import unsupported

Format = modular_kernel.FusedMoEActivationFormat

# The others move weights too, or lay out tokens in ways of their own.
BACK_ENDS = (
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_low_latency",
    "flashinfer_all2allv",
    "flashinfer_nvlink_one_sided",
    "flashinfer_nvlink_two_sided",
    "nixl_ep",
)


def is_used(moe: Any) -> bool:
    parallel = moe.moe_parallel_config
    if parallel.use_all2all_kernels and parallel.all2all_backend not in BACK_ENDS:
        usable = ", ".join(BACK_ENDS)
        raise unsupported(f"--all2all-backend {parallel.all2all_backend}: use one of {usable}")
    return bool(parallel.use_all2all_kernels)


class _Experts(modular_kernel.FusedMoEExpertsModular):  # type: ignore[misc]
    def __init__(self, layer: Any, **sizes: int) -> None:
        super().__init__(layer.moe_config, FUSED_MOE_UNQUANTIZED_CONFIG, **sizes)
        self._module = layer.anyfp4

    # vLLM asks these only of the kernels that it chooses among itself.
    _supports_activation = _supports_current_device = _supports_no_act_and_mul = None
    _supports_parallel_config = _supports_quant_scheme = None

    def _workspace_shape(self, tokens: int, top_k: int) -> tuple[int]:
        size = self._module.layer.workspace_bytes(tokens, top_k)
        return (-(-size // self.moe_config.in_dtype.itemsize),)

    def _run(self, out: torch.Tensor, x: torch.Tensor, *routing: torch.Tensor, **rest: Any) -> None:
        experts: MoE = self._module.layer
        experts(x[:, : experts.inputs], *routing, out=out[:, : experts.inputs], **rest)
        if out.shape[1] > experts.inputs:
            out[:, experts.inputs :] = 0


class ContiguousExperts(_Experts):
    """Tokens come as rows, each with global ids, and leave as weighted sums."""

    @staticmethod
    def activation_format() -> Any:
        return Format.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, _: int, hidden: int, top_k: int, *__: Any) -> Any:
        return (0,), self._workspace_shape(tokens, top_k), (tokens, hidden)

    def apply(self, output: torch.Tensor, hidden_states: torch.Tensor, **given: Any) -> None:
        self._run_given(output, hidden_states, given)

    def _run_given(
        self, out: torch.Tensor, x: torch.Tensor, given: dict[str, Any], **more: torch.Tensor
    ) -> None:
        options = {"expert_map": given["expert_map"], "workspace": given["workspace2"]}
        self._run(out, x, given["topk_ids"], output_weights(given), **options, **more)


def output_weights(given: dict[str, Any]) -> torch.Tensor:
    """Where they go on the experts' input, the dispatch has put them there."""
    weights = given["topk_weights"]
    return torch.ones_like(weights) if given["apply_router_weight_on_input"] else weights


class BatchedExperts(_Experts):
    """Each local expert has a block of rows, of which only the first are tokens. They leave as they
    came, and the combine weighs them."""

    @staticmethod
    def activation_format() -> Any:
        return Format.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, rows: int, _: int, hidden: int, *__: Any) -> Any:
        experts = self._module.num_experts
        return (0,), self._workspace_shape(experts * rows, 1), (experts, rows, hidden)

    def apply(self, output: torch.Tensor, hidden_states: torch.Tensor, **given: Any) -> None:
        experts, rows, hidden = hidden_states.shape
        numbers = torch.arange(max(experts, rows), dtype=torch.int32, device=output.device)
        counts = given["expert_tokens_meta"].expert_num_tokens[:experts, None]
        ids = torch.where(numbers[:rows] < counts, numbers[:experts, None], -1).view(-1, 1)
        out, x = output.view(-1, hidden), hidden_states.reshape(-1, hidden)
        weights = torch.ones_like(ids, dtype=torch.float32)
        self._run(out, x, ids, weights, workspace=given["workspace2"])


def kernel_between(transport: Any, layer: Any) -> Any:
    if transport.activation_format == Format.Standard:
        return modular_kernel.FusedMoEKernel(transport, ContiguousExperts(layer))
    sizes = {
        "max_num_tokens": transport.max_num_tokens_per_rank(),
        "num_dispatchers": transport.num_dispatchers(),
    }
    return modular_kernel.FusedMoEKernel(transport, BatchedExperts(layer, **sizes))


def transport_for(layer: Any) -> Any:
    tables = layer._expert_routing_tables()
    return maybe_make_prepare_finalize(
        layer.moe_config, FUSED_MOE_UNQUANTIZED_CONFIG, tables, allow_new_interface=True
    )


def run(
    kernel: Any,
    layer: Any,
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    **shared: Any,
) -> torch.Tensor:
    # It reads only the number of experts from these.
    matrices = x.new_empty(layer.local_num_experts, 0, 0)
    return kernel.apply(
        x,
        matrices,
        matrices,
        weights,
        ids,
        layer.activation,
        layer.global_num_experts,
        layer.expert_map,
        layer.apply_router_weight_on_input,
        **shared,
    )
