"""Says a router of vLLM's in the options of `MoE.from_logits`, where they can say it."""

from typing import Any

import torch

from ..routing import route

# These look only at the logits. A subclass might not, so they are known by name.
PLAIN_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter")
UNUSUAL_PARTS = ("_hash_indices_table", "bias_vl", "custom_routing_function", "eplb_state")
SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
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


def agrees(router: Any, options: dict[str, Any], device: str) -> bool:
    """Some routers ignore a setting that they hold, so only a trial shows what they compute."""
    shape = TRIAL_TOKENS, router.global_num_experts
    seeded = torch.Generator("cpu").manual_seed(0)
    logits = torch.randn(shape, generator=seeded, dtype=torch.float32, device="cpu").to(device)

    def by_expert(ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(logits).scatter_(1, ids.long(), weights.float())

    weights, ids = router.select_experts(hidden_states=logits, router_logits=logits.clone())
    ours = by_expert(*route(logits, **options))
    return bool(torch.allclose(ours, by_expert(ids, weights), rtol=MOST_DIFFERENCE, atol=0))
