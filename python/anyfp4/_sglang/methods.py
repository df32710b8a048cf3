"""SGLang's linear layers and routed experts on our kernels."""

import json
from typing import Any

import torch
from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase
from sglang.srt.runtime_context import get_server_args

from .. import _engines, layers, nn
from .._native import CheckpointError
from .source import ROW_BITS, Source

ALL = slice(None)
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
        tags = torch.full((sum(output_partition_sizes), 1), -1, dtype=torch.int64)
        layer.weight = torch.nn.Parameter(tags, requires_grad=False)
        layer.weight.output_dim, layer.weight.weight_loader = 0, options["weight_loader"]

    def expect_bias(self, layer: Any) -> None:
        """SGLang leaves a bias that the checkpoint lacks as it was allocated."""
        if layer.bias is not None:
            layer.bias.data.fill_(torch.nan)

    def process_weights_after_loading(self, layer: Any) -> None:
        checkpoint, tags = self._source.checkpoint, layer.weight.data.flatten().cpu()
        if (tags >> ROW_BITS <= 0).any():
            raise self._error("the checkpoint lacks some of its rows")
        if layer.bias is not None and layer.bias.isnan().any():
            raise self._error("its bias is missing or NaN")
        runs = list(self._source.rows_of(tags))
        if layer.bias is None and any(name in self._source.biased for name, _ in runs):
            raise self._error(_engines.STRAY_BIAS)
        described = [checkpoint.layers[name] for name, _ in runs]
        if other := {own["inputs"] for own in described} - {self._inputs}:
            raise self._error(f"it has {min(other)} inputs, but config.json gives {self._inputs}")
        split = self._share != self._inputs
        start = get_group_rank_size(layer.tp_group)[0] * self._share if split else 0
        block = described[0]["block"]
        columns, self._padding = _engines.whole_blocks_around(start, start + self._share, block)
        parts = [
            _engines.part_of(checkpoint.weight(name), rows, columns, with_bias=False)
            for name, rows in runs
        ]
        declared = _engines.most_bits(own["precision"] for own in described)
        precision, device = _engines.asked_precision() or declared, str(layer.weight.device)
        layer.anyfp4 = nn.Linear(layers.Linear(parts, precision, device))

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if any(self._padding):
            x = torch.nn.functional.pad(x, self._padding)
        y = layer.anyfp4(x)
        return y if bias is None else y + bias

    def _error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self._source.folder}: {self._prefix}: {cause}")


class Fp4MoeMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """SGLang routes, makes ids local, adds shared experts and sums over ranks."""

    def __init__(self, source: Source, described: dict[str, Any]) -> None:
        _engines.refuse_other_activation(json.loads(get_server_args().json_model_override_args))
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
                raise CheckpointError(f"{self._source.folder}: {own['name']}: {cause}")
        width = layer.intermediate_size_per_partition * layer.moe_tp_size
        found = [own["experts"], own["inputs"], own["intermediate"]]
        if found != (expected := [layer.num_experts, layer.hidden_size, width]):
            cause = f"it is {found}, but SGLang makes it {expected}"
            raise CheckpointError(f"{self._source.folder}: {own['name']}: {cause}")

    def process_weights_after_loading(self, layer: Any) -> None:
        own, names = self._described, self._source.experts[self._described["name"]]
        share = _engines.share_of_experts(
            own["intermediate"], own["block"], layer.moe_tp_size, layer.moe_tp_rank
        )
        layer.anyfp4 = None
        if share.start == share.stop:
            return
        first = layer.moe_ep_rank * layer.num_local_experts

        def stack(role: str, rows: slice, columns: slice, with_bias: bool) -> Any:
            experts = range(first, first + layer.num_local_experts)
            weights = (self._source.checkpoint.weight(names[expert, role]) for expert in experts)
            return _engines.stack_of(
                [_engines.part_of(w, rows, columns, with_bias) for w in weights]
            )

        config, device = self.moe_runner_config, layer.w13_weight.device
        experts = layers.MoE(
            stack("gate", share, ALL, True) if (0, "gate") in names else None,
            stack("up", share, ALL, True),
            stack("down", ALL, share, layer.moe_tp_rank == 0),
            precision=_engines.asked_precision() or own["precision"],
            device=str(device),
            weights_on_input=config.apply_router_weight_on_input,
            # As SGLang's own kernels do. On a CPU its models apply the factor themselves.
            routed_scale=(device.type == "cuda" and config.routed_scaling_factor) or 1,
            **_engines.activation_of(own),
        )
        layer.anyfp4 = nn.MoE(experts)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, routing = dispatch_output.hidden_states, dispatch_output.topk_output
        if not TopKOutputChecker.format_is_standard(routing):
            raise ValueError(f"--quantization anyfp4 can't take a {type(routing).__name__}")
        if layer.anyfp4 is None:
            return StandardCombineInput(torch.zeros_like(x))
        return StandardCombineInput(layer.anyfp4(x, routing.topk_ids, routing.topk_weights))
