"""SGLang's linear layers and routed experts on our kernels."""

from typing import Any

import torch
from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase

from .._engines import asked_precision
from .._shards import LinearShard, experts_shard
from .._source import Source, blank_tags

PLAIN_SWIGLU = {"activation": "silu", "is_gated": True} | dict.fromkeys(
    ("gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit")
)


class Fp4LinearMethod(LinearMethodBase):  # type: ignore[misc]
    """SGLang splits the rows among ranks, and we split the columns."""

    def __init__(self, source: Source, prefix: str) -> None:
        self._source, self._prefix = source, prefix

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        *_: object,
        **options: Any,
    ) -> None:
        self._inputs, self._share = input_size, input_size_per_partition
        layer.weight = blank_tags(sum(output_partition_sizes))
        layer.weight.output_dim, layer.weight.weight_loader = 0, options["weight_loader"]

    def expect_bias(self, layer: Any) -> None:
        """SGLang leaves a bias that the checkpoint lacks as it was allocated."""
        if layer.bias is not None:
            layer.bias.data.fill_(torch.nan)

    def process_weights_after_loading(self, layer: Any) -> None:
        split = self._share != self._inputs
        start = get_group_rank_size(layer.tp_group)[0] * self._share if split else 0
        place = layer.weight.data, slice(start, start + self._share), self._inputs
        has_bias = layer.bias is not None
        layer.anyfp4 = LinearShard(self._source, self._prefix, *place, has_bias, asked_precision())
        if has_bias and layer.bias.isnan().any():
            raise self._source.error(self._prefix, "its bias is missing or NaN")

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return layer.anyfp4(x, bias)


class Fp4MoeMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """SGLang routes, makes ids local, adds shared experts and sums over ranks."""

    def __init__(self, source: Source, described: dict[str, Any]) -> None:
        self._source, self._described = source, described

    def create_weights(self, layer: Any, **_: object) -> None:
        # Some models look at its dtype, and it tells the device.
        layer.w13_weight = torch.nn.Parameter(torch.empty(0, 0, 0, dtype=torch.uint8), False)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.moe_runner_config, own = moe_runner_config, self._described
        if moe_runner_config.no_combine:
            raise ValueError("--quantization anyfp4 doesn't support experts with no_combine")
        for name, plain in PLAIN_SWIGLU.items() if own["activation"] == "swiglu" else ():
            if (asked := getattr(moe_runner_config, name) or None) != plain:
                cause = f"SGLang's {name} is {asked}, but config.json makes it plain SwiGLU"
                raise self._source.error(own["name"], cause)
        width = layer.intermediate_size_per_partition * layer.moe_tp_size
        self._source.require_sizes(own, layer.num_experts, layer.hidden_size, width)

    def process_weights_after_loading(self, layer: Any) -> None:
        config, device = self.moe_runner_config, layer.w13_weight.device
        first = layer.moe_ep_rank * layer.num_local_experts
        layer.anyfp4 = experts_shard(
            self._source,
            self._described["name"],
            range(first, first + layer.num_local_experts),
            layer.moe_tp_size,
            layer.moe_tp_rank,
            asked_precision(),
            device=str(device),
            weights_on_input=config.apply_router_weight_on_input,
            # As SGLang's own kernels do. On a CPU its models apply the factor themselves.
            routed_scale=(device.type == "cuda" and config.routed_scaling_factor) or 1,
        )

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, routing = dispatch_output.hidden_states, dispatch_output.topk_output
        if not TopKOutputChecker.format_is_standard(routing):
            raise ValueError(f"--quantization anyfp4 can't take a {type(routing).__name__}")
        if layer.anyfp4 is None:
            return StandardCombineInput(torch.zeros_like(x))
        return StandardCombineInput(layer.anyfp4(x, routing.topk_ids, routing.topk_weights))
