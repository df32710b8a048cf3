"""LoRA on our experts. vLLM's own kernels multiply by the adapters, before and after our layer."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin

from . import all_to_all
from .loading import gate_and_up
from .options import unsupported


class AdaptedExperts(LoRAExpertsMixin, all_to_all.ContiguousExperts):  # type: ignore[misc]
    def apply(self, output: torch.Tensor, hidden_states: torch.Tensor, **given: Any) -> None:
        context, x, ids = self._lora_context, hidden_states, given["topk_ids"]
        if context is None:
            return super().apply(output, x, **given)
        tokens, top_k = ids.shape
        common = {"w1": given["w1"], "w2": given["w2"], "num_tokens": tokens, "top_k_num": top_k}
        common["topk_weights"] = all_to_all.output_weights(given)
        addend = x.new_zeros(tokens, top_k, given["w1"].shape[1])
        order = self.apply_w13_lora(
            context, y=addend, x=x, topk_ids=ids, expert_map=given["expert_map"], **common
        )
        parts = gate_and_up(self.moe_config, addend.shape[-1])
        if parts[0].step is not None:  # They alternate.
            addend = torch.cat([addend[..., part] for part in parts], -1)
        intermediate = x.new_zeros(tokens, top_k, given["w2"].shape[2])
        self._run_given(output, x, given, addend=addend, intermediate=intermediate)
        del addend
        names = "sorted_token_ids_lora", "expert_ids_lora", "num_tokens_post_padded_lora"
        common |= zip((*names, "token_lora_mapping"), order, strict=True)
        added = x.new_zeros(tokens, top_k, x.shape[1])
        self.apply_w2_lora(context, y=added, x=intermediate.flatten(0, 1), **common)
        output += added.sum(1)
        return None


def require_equal_shares(moe: Any, block: int) -> None:
    """vLLM cuts an adapter into equal parts, and ours are whole scale blocks."""
    share = moe.intermediate_size_per_partition
    if share % block != 0 or share * moe.tp_size != moe.intermediate_size:
        cause = f"{moe.intermediate_size} wide, on {moe.tp_size} ranks with blocks of {block}"
        raise unsupported(f"LoRA on experts that are {cause}: use --enable-expert-parallel")


def kernel_for(layer: Any) -> Any:
    """vLLM will look for the matrices under these names, for their shapes and their device."""
    moe, one = layer.moe_config, layer.anyfp4.layer.storage[0].new_empty(())
    hidden, width = moe.hidden_dim, moe.intermediate_size_per_partition
    shapes = {"w13": ((2 if moe.is_act_and_mul else 1) * width, hidden), "w2": (hidden, width)}
    for stem, shape in shapes.items():
        layer._parameters.pop(f"{stem}_weight", None)
        setattr(layer, f"{stem}_weight", one.expand(layer.local_num_experts, *shape))
    return modular_kernel.FusedMoEKernel(all_to_all.transport_for(layer), AdaptedExperts(layer))
