"""TensorRT-LLM's linear layers and routed experts on our kernels.

Its own modules stay, and keep doing the routing and the communication. Each of these takes one
over before its weights are allocated, packs once the model is loaded, and can then be compared
with the same layer as the library reads it: whole, and on the CPU.
"""

from typing import Any, NoReturn

import torch
from tensorrt_llm._torch.models.modeling_utils import remove_weights
from tensorrt_llm._torch.modules.linear import LinearMethodBase, TensorParallelMode

from .._shards import LinearShard, experts_shard
from .._source import Source, blank_tags

Outputs = tuple[torch.Tensor, torch.Tensor]  # the module's, and the checkpoint's


def refuse_new_weights(*_: object, **__: object) -> NoReturn:
    raise ValueError("anyfp4 doesn't support updating weights")


def _sample(width: int, dtype: torch.dtype) -> torch.Tensor:
    """Every rank draws the same."""
    generator = torch.Generator("cpu").manual_seed(width)
    return torch.randn(8, width, generator=generator, device="cpu").to(dtype)


class Fp4Linear(LinearMethodBase):  # type: ignore[misc]
    """The 16-bit method loads the tags. This one replaces it, and inherits none of its GEMMs."""

    def __init__(self, source: Source, name: str, module: Any) -> None:
        self._source, self.name, self._module = source, name, module
        module.weight = blank_tags(module.out_features)
        split, share = module.tp_mode == TensorParallelMode.ROW, module.in_features
        start = module.tp_rank * share if split else 0
        self._columns = slice(start, start + share)
        self._inputs = module.tp_size * share if split else share
        if split and module.tp_sharding not in (None, (start, start + share)):
            raise source.error(name, "anyfp4 doesn't support uneven tensor parallelism")

    def pack(self, precision: str | None, _device: torch.device) -> None:
        """The layer is made where its tags are."""
        module = self._module
        place = module.weight.data, self._columns, self._inputs
        module.anyfp4 = LinearShard(self._source, self.name, *place, module.has_bias, precision)
        module.quant_method = self

    def apply(self, module: Any, input: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return module.anyfp4(input, bias)

    def outputs(self, device: torch.device) -> Outputs:
        module = self._module
        x = _sample(module.in_features, module.dtype)
        whole = x.new_zeros(len(x), self._inputs, dtype=torch.float32)
        whole[:, self._columns] = x
        parts = [
            self._source.checkpoint.linear(name, "a16", "cpu")(whole)[:, rows]
            for name, rows in self._source.rows_of(self.name, module.weight.data)
        ]
        return module.apply_linear(x.to(device), module.bias), torch.cat(parts, 1)

    create_weights = load_weights_vanilla = refuse_new_weights
    load_weights_fused_qkv_linear = load_weights_fused_gate_up_linear = refuse_new_weights


class Fp4Experts:
    def __init__(self, source: Source, name: str, module: Any, own: dict[str, Any]) -> None:
        self._source, self.name, self._module = source, name, module
        self._layer: str = own["name"]
        source.require_sizes(own, module.num_experts, module.hidden_size, module.intermediate_size)
        kind, limit = module.activation.kind.name, module.activation.constants().limit
        if own["activation"] == "swiglu" and (kind != "Swiglu" or limit is not None):
            asked = kind if limit is None else f"{kind} with a limit"
            raise source.error(name, f"TensorRT-LLM makes it {asked}, but config.json plain SwiGLU")
        if module.dwdp_manager is not None:
            raise ValueError("anyfp4 doesn't support dwdp_config")
        remove_weights(module.backend)
        module.forward_impl = self._forward

    def pack(self, precision: str | None, device: torch.device) -> None:
        module = self._module
        local = range(module.slot_start, module.slot_end)
        table = [e - local.start if e in local else -1 for e in range(module.num_experts)]
        module.anyfp4 = experts_shard(
            self._source,
            self._layer,
            local,
            module.tp_size,
            module.tp_rank,
            precision,
            device=str(device),
            expert_map=table if module.ep_size > 1 else None,
            weights_on_input=module.apply_router_weight_on_input,
        )

    def _forward(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        *,
        do_finalize: bool = True,
        output_dtype: torch.dtype | None = None,
        all_rank_num_tokens: list[int] | None = None,  # These two are for attention DP.
        use_dp_padding: bool | None = None,
        **others: Any,
    ) -> torch.Tensor:
        for name, value in (others | {"do_finalize=False": not do_finalize}).items():
            if isinstance(value, torch.Tensor) or value:
                raise ValueError(f"anyfp4 doesn't support experts that are called with {name}")
        module = self._module
        if module.anyfp4 is None:
            y = torch.zeros_like(x)
        else:
            y = module.anyfp4(x, *module.routing_method.apply(router_logits))
        return module.reducescatter_or_allreduce(y.to(output_dtype or x.dtype))

    def outputs(self, device: torch.device) -> Outputs:
        module = self._module
        x = _sample(module.hidden_size, module.dtype)
        logits = _sample(module.num_experts, torch.float32).to(device)
        y = module(x.to(device), logits)
        if module.parallel_size > 1 and not module.reduce_results:
            y = module.all_reduce(y)
        ids, weights = (own.cpu() for own in module.routing_method.apply(logits))
        return y, self._source.checkpoint.moe(self._layer, "a16", "cpu")(x.float(), ids, weights)
