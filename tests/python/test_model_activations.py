"""The keys of a config that change what experts compute, against the models' own formulas."""

import anyfp4
import pytest
import torch
from cases import EXPERTS, SPARSE, config
from test_dialects import recorded
from torch.nn.functional import silu


def plain(gate, up):
    return silu(gate) * up


def before(limit):
    return lambda gate, up: silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def after(limit):
    return lambda gate, up: silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def oai(alpha, limit, beta=1):
    def formula(gate, up):
        gate = gate.clamp(max=limit)
        return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta)

    return formula


OAI = {"hidden_act": "swigluoai", "swiglu_alpha": 1.5, "swiglu_limit": 3}


@pytest.mark.parametrize(
    ("keys", "formula"),
    [
        ({"model_type": "bailing_hybrid", "expert_swiglu_limit_list": [4]}, after(4)),
        ({"model_type": "bailing_hybrid", "expert_swiglu_limit_list": [0, 4]}, plain),
        ({"model_type": "bailing_hybrid", "share_expert_swiglu_limit_list": [4]}, plain),
        ({"model_type": "step3p5", "swiglu_limits": [2.5]}, after(2.5)),
        ({"model_type": "exaone_moe", "swiglu_limits": [2]}, before(2)),
        ({"model_type": "deepseek_v4", "swiglu_limit": 2}, before(2)),
        ({"model_type": "deepseek_v41_text", "swiglu_limit": 2}, before(2)),
        ({"model_type": "hy_v4_flash"}, before(10)),
        ({"model_type": "step5", "swiglu_limits": [7.0]}, after(7)),
        ({"model_type": "glm5_next", "swiglu_limit": 3}, before(3)),
        (OAI | {"swiglu_beta": 1.0}, oai(1.5, 3)),
        (OAI | {"swiglu_beta": 0}, oai(1.5, 3, 0)),
        ({"model_type": "minimax_m3", "hidden_act": "swigluoai"}, oai(1.702, 7)),
        ({"swiglu_limit": None, "router_logit_softcapping": 30}, plain),
    ],
)
def test_experts_follow_the_config(editable, keys, formula):
    copy = editable(SPARSE)
    config(**keys)(copy)
    moe = copy.open().moe(EXPERTS, "a16", "cpu")
    arrays = recorded(SPARSE)
    gate, up, down = (
        torch.tensor(arrays[f"{EXPERTS}.2.{name}_proj"]).double() for name in ("gate", "up", "down")
    )
    x = torch.randn(16, 128, generator=torch.Generator().manual_seed(0))
    x *= 5 / (x.double() @ gate.T).std()  # so that every limit is reached
    hidden = formula(x.double() @ gate.T, x.double() @ up.T)
    y = moe(x, torch.full((16, 1), 2), torch.ones(16, 1))
    # FP32 sums of up to 128 terms, through two layers.
    tolerance = 2 * 128 * 2.0**-24 * (hidden.abs() @ down.abs().T).max().item()
    torch.testing.assert_close(y.double(), hidden @ down.T, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (OAI | {"swiglu_beta": 0.5}, "swiglu_beta must be 0 or 1"),
        (OAI | {"swiglu_limit": "7"}, "swiglu_limit must hold numbers"),
        ({"model_type": "step3p5", "swiglu_limits": 7}, "swiglu_limits must be a list"),
        ({"swiglu_alpha": 1.7}, "swiglu_alpha may change"),
        ({"zero_expert_num": 2}, "zero_expert_num may change"),
        ({"apply_router_weight_on_input": True}, "apply_router_weight_on_input may change"),
        ({"activation_clip": 10}, "activation_clip may change"),
        ({"activation_clamp_value": 16}, "activation_clamp_value may change"),
    ],
)
def test_what_is_not_understood_is_named(editable, keys, cause):
    copy = editable(SPARSE)
    config(**keys)(copy)
    with pytest.raises(anyfp4.CheckpointError, match=f"config.json: {cause}"):
        copy.open()
