"""Says a router of vLLM's in the options of `MoE.from_logits`, where they can say it."""

from typing import Any

import torch
from vllm import envs
from vllm.forward_context import get_forward_context, is_forward_context_available

from ..routing import route
from .options import gathers_tokens

# These look only at the logits. A subclass might not, so they are known by name.
PLAIN_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter")
UNUSUAL_PARTS = ("_hash_indices_table", "bias_vl", "custom_routing_function", "eplb_state")
SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
MOST_TOKENS = 256
TRIAL_TOKENS = 64
# Far above what fast exponentials differ by, and an eighth of a rounding of the output to FP16.
MOST_DIFFERENCE = 2**-14


def options_of(router: Any) -> dict[str, Any] | None:
    if type(router).__name__ not in PLAIN_ROUTERS or router.scoring_func not in SCORINGS:
        return None
    if any(getattr(router, name, None) is not None for name in UNUSUAL_PARTS):
        return None
    if getattr(router, "num_fused_shared_experts", 0):
        return None
    bias = getattr(router, "e_score_correction_bias", None)
    groups = getattr(router, "num_expert_group", None) or 1
    top_groups = getattr(router, "topk_group", None) or 1
    if top_groups >= groups:
        groups = top_groups = 1
    elif bias is None or router.global_num_experts % groups != 0:
        return None  # Without a bias, it ranks groups by their best expert and not their best two.
    return {
        "top_k": router.top_k,
        "scoring": SCORINGS[router.scoring_func],
        "normalize": router.renormalize,
        "scale": getattr(router, "routed_scaling_factor", 1.0),
        "correction_bias": None if bias is None else bias.detach().float(),
        "groups": groups,
        "top_groups": top_groups,
    }


def most_tokens(moe: Any) -> int:
    """That we route. Our router gains by starting under its neighbours, which a long batch would
    hardly notice. And only vLLM knows which of other ranks' rows are padding."""
    return 1 if gathers_tokens(moe) else MOST_TOKENS


def padding_of(tokens: int) -> torch.Tensor | None:
    """Which rows only fill a graph's batch. A lone token is real, and with no marks it is routed
    inside the first GEMM. Marks of another length are for other rows."""
    if tokens == 1 or not envs.VLLM_MOE_SKIP_PADDING or not is_forward_context_available():
        return None
    marks = get_forward_context().is_padding
    return marks if marks is not None and len(marks) == tokens else None


def agrees(router: Any, options: dict[str, Any], device: str) -> bool:
    """Some routers ignore a setting that they hold, so only a trial shows what they compute."""
    shape = TRIAL_TOKENS, router.global_num_experts
    seeded = torch.Generator("cpu").manual_seed(0)
    logits = torch.randn(shape, generator=seeded, dtype=torch.float32, device="cpu").to(device)

    def by_expert(ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        # On the host, since each kernel that torch loads keeps some of the GPU's memory.
        zeros = torch.zeros_like(logits, device="cpu")
        return zeros.scatter_(1, ids.cpu().long(), weights.cpu().float())

    weights, ids = router.select_experts(hidden_states=logits, router_logits=logits.clone())
    ours = by_expert(*route(logits, **options))
    return bool(torch.allclose(ours, by_expert(ids, weights), rtol=MOST_DIFFERENCE, atol=0))
