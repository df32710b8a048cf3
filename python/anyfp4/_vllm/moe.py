"""vLLM's routed experts on our kernels. It sums over ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from .. import layers, nn
from .._engines import (
    STRAY_BIAS,
    activation_of,
    asks_for_atomic_sum,
    refuse_other_activation,
    share_of_experts,
)
from .._native import CheckpointError
from . import all_to_all, gates, lora, routing
from .loading import Scheme, Stored, gate_and_up
from .options import options_for, overridden_keys, unsupported
from .packing import Packing
from .shared import SharedExpert


def _activation_of(moe: Any) -> dict[str, Any] | None:
    """The options of `anyfp4.MoE`, or None if we have no such activation."""
    name, limit, offset = moe.activation.value, moe.swiglu_limit, moe.swiglu_beta or 0
    if name == "silu":
        return {"activation": "swiglu", "limit": limit}
    if name == "swiglustep":
        return {"activation": "swiglu_step", "limit": limit}
    if name == "swigluoai":
        return {"activation": "gpt_oss", "alpha": moe.swiglu_alpha, "limit": limit}
    if name == "swigluoai_uninterleave" and offset in (0, 1):
        kind = "gpt_oss" if offset else "swiglu"
        return {"activation": kind, "alpha": moe.swiglu_alpha or 1, "limit": limit}
    if name == "situ" and moe.activation_situ_linear_beta:
        betas = {"beta": moe.activation_situ_beta, "linear_beta": moe.activation_situ_linear_beta}
        return {"activation": "situ", **betas}
    kind = {"gelu_tanh": "geglu", "relu2_no_mul": "relu2"}.get(name, "")
    return {"activation": kind} if kind else None


class Fp4MoeMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Tensor-parallel ranks get whole scale blocks of each expert, so the last get fewer, or none.

    vLLM's gpt-oss model deals them in the same way, before its tensors reach us.
    """

    supports_eplb = True

    def __init__(self, scheme: Scheme, layer: Any, prefix: str, described: dict[str, Any]) -> None:
        """`described` is its entry in `Checkpoint.layers`, if there is one."""
        super().__init__(layer.moe_config)
        options = options_for("moe", prefix)
        self._first = Stored(scheme, layer, prefix, options, "w13_")
        self._down = Stored(scheme, layer, prefix, options, "w2_")
        self._packing = Packing(self._first, self._down)
        if "biased" in described and not self.moe.has_bias:
            raise self._first.error(STRAY_BIAS)
        activation = _activation_of(self.moe)
        # Many of its models assume SiLU, or pass on a limit but not the formula that it belongs to.
        if described.get("activation", "swiglu") != "swiglu":
            refuse_other_activation(overridden_keys())
            activation = activation_of(described)
        if activation is None:
            raise unsupported(f"the activation {self.moe.activation.value}")
        self._activation = activation
        config = get_current_vllm_config()
        self._runners = config.compilation_config.static_forward_context
        self._compile_key = config.additional_config
        self._routing: dict[str, Any] | None = None

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def create_weights(self, layer: Any, num_experts: int, **_: object) -> None:
        hidden_size = self.moe.hidden_dim_unpadded  # Some all-to-all back ends widen the tokens.
        whole, block = self.moe.intermediate_size, self._first.scheme.block
        if whole % block != 0 or hidden_size % block != 0:
            raise self._first.error(f"it is declared FP4, but is {hidden_size} x {whole}")
        share = share_of_experts(whole, block, self.moe.tp_size, self.moe.tp_rank)
        self._start = share.start
        width = self._width = share.stop - share.start
        parts = 2 if self.moe.is_act_and_mul else 1
        if self._first.options.adapted:
            lora.require_equal_shares(self.moe, block)

        def loader(axis: int | None) -> Callable[..., bool]:
            return partial(self._load, layer, axis)

        self._first.add_matrix((num_experts, parts * width, hidden_size), loader(0))
        self._first.add_scales((num_experts, parts), hidden_size, loader(None))
        self._down.add_matrix((num_experts, hidden_size, width), loader(-1))
        self._down.add_scales((num_experts, 1), width, loader(-1))
        if self.moe.has_bias:
            self._first.add("bias", torch.zeros(num_experts, parts * width), loader(0))
            self._down.add("bias", torch.zeros(num_experts, hidden_size), loader(None))
        self._packing.expect_settings(layer)

    def _load(
        self,
        layer: Any,
        axis: int | None,
        parameter: Any,
        tensor: torch.Tensor,
        weight_name: str,
        shard_id: str | None,
        expert_id: int | None,
        return_success: bool = False,
    ) -> bool:
        """`axis` is the tensor's along the intermediate size. With no `shard_id`, the tensor is
        this rank's share of all its experts."""
        target = parameter.data
        if shard_id is not None:
            if tensor.ndim == 3:
                raise ValueError(
                    "--quantization anyfp4 needs --load-format auto for stacked experts"
                )
            expert = layer._map_global_expert_id_to_local_expert_id(expert_id)
            if expert < 0:
                return False
            target = target[expert]
            if shard_id != "w2" and self.moe.is_act_and_mul:
                target = target[gate_and_up(self.moe, len(target))[shard_id == "w3"]]
            if axis is not None and tensor.numel() > 1:
                size, whole = tensor.shape[axis], self.moe.intermediate_size
                tensor = tensor.narrow(
                    axis, self._start * size // whole, self._width * size // whole
                )
        if tensor.squeeze().shape != target.squeeze().shape:
            cause = f"a tensor of {list(tensor.shape)} doesn't fit its {list(target.shape)}"
            raise CheckpointError(f"{weight_name}: {cause}")
        target.copy_(tensor.reshape(target.shape))
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        make = partial(self._make, layer) if self._width > 0 else None
        self._packing.pack(layer, make, **self._activation)
        if self._first.options.adapted:
            self.moe_kernel = lora.kernel_for(layer)
        elif all_to_all.is_used(self.moe):
            self.moe_kernel = all_to_all.kernel_between(all_to_all.transport_for(layer), layer)
        if self._first.options.balanced:
            self._let_experts_move(layer)
        if make is not None and self.moe_kernel is None and self._first.options.may_route:
            self._take_routing(layer)

    def _take_routing(self, layer: Any) -> None:
        runner, device = self._runners[layer.layer_name], layer.anyfp4.layer.device
        if device != "cpu":  # There, vLLM packs a gate's weights for a quicker GEMM than ours.
            gates.take_beside(runner)
        self._router = runner.router
        options = routing.options_of(self._router)
        if options and routing.agrees(self._router, options, device):
            self._routing, self._most_routed = options, routing.most_tokens(self.moe)

    @property
    def is_monolithic(self) -> bool:
        """Whether vLLM hands us logits."""
        return self._routing is not None

    def _let_experts_move(self, layer: Any) -> None:
        """vLLM exchanges rows of the arrays that it is given, and a row of storage stands alone."""
        experts = layer.anyfp4.layer
        if experts.plan(1, layer.top_k, dtype=self.moe.in_dtype).kernel == "sm80_scalar":
            cause = "whose scales lie too far apart for the other ranks' kernels"
            raise unsupported(f"expert load balancing for {self._first.prefix}, {cause}")
        layer.get_expert_weights = lambda: list(experts.storage)

    def _make(self, layer: Any, **options: Any) -> nn.MoE:
        parts, biased = gate_and_up(self.moe, 2 * self._width), self.moe.has_bias
        *gate, up = (self._first.weight(rows, part, biased) for part, rows in enumerate(parts))
        down = self._down.weight(slice(None), 0, biased and self.moe.tp_rank == 0)
        runner = self._runners[layer.layer_name]
        takes_shared = self._can_take_shared() and up.pre_quant_scale is None
        shared = SharedExpert.beside(runner, options, down) if takes_shared else None
        if shared is not None:
            options |= {"shared": shared.weights, "routed_scale": shared.routed_scale}
        experts = layers.MoE(
            gate[0] if gate else None,
            up,
            down,
            expert_map=None if all_to_all.is_used(self.moe) else layer.expert_map,
            weights_on_input=layer.apply_router_weight_on_input,
            atomic_sum=asks_for_atomic_sum(),
            **options,
        )
        module = nn.MoE(experts)
        if shared is not None:
            shared.leave_to(module)
            # That changes the graph, so vLLM mustn't take one from its cache that still has it.
            self._compile_key.setdefault("anyfp4_shared_experts", []).append(layer.layer_name)
        return module

    def _can_take_shared(self) -> bool:
        options = self._first.options
        if options.adapted or options.balanced or all_to_all.is_used(self.moe):
            return False
        offloaded = self._first.is_offloaded() or self._down.is_offloaded()
        return not offloaded and isinstance(self._compile_key, dict)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **shared: Any,
    ) -> torch.Tensor:
        if self.moe_kernel is not None:
            return all_to_all.run(self.moe_kernel, layer, x, topk_weights, topk_ids, **shared)
        return layer.anyfp4(x, topk_ids, topk_weights) if self._width > 0 else torch.zeros_like(x)

    def apply_monolithic(
        self, layer: Any, x: torch.Tensor, router_logits: torch.Tensor, input_ids: Any = None
    ) -> torch.Tensor:
        if self._routing and not torch.compiler.is_compiling() and len(x) <= self._most_routed:
            padding = routing.padding_of(len(x))
            return layer.anyfp4.layer.from_logits(
                x, router_logits, padding=padding, **self._routing
            )
        weights, ids = self._router.select_experts(x, router_logits, input_ids=input_ids)
        return layer.anyfp4(x, ids, weights)

    def maybe_roundup_sizes(self, hidden_size: int, width: int, *rest: Any) -> Any:
        if all_to_all.is_used(self.moe):
            return super().maybe_roundup_sizes(hidden_size, width, *rest)
        return hidden_size, width
