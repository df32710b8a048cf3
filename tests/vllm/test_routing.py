"""Decode batches are routed by our kernels, where they compute what vLLM's router does."""

from functools import partial
from types import SimpleNamespace

import anyfp4
import cases
import engine
import pytest
import torch
from anyfp4._vllm import gates, routing
from checkpoints import expect_from_pretrained, gpt_oss, quantized
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

SPARSE = cases.FIXTURES / cases.SPARSE
ONE_AT_A_TIME = {"max_num_batched_tokens": 1, "max_num_seqs": 1}
BIAS = torch.linspace(-0.2, 0.2, 32).roll(11)


def _counting(llm):
    calls, from_logits = [], anyfp4.MoE.from_logits
    anyfp4.MoE.from_logits = lambda *own, **named: calls.append(1) or from_logits(*own, **named)
    return engine.log_probabilities(llm)[0], len(calls)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("qwen3-moe", {"ranks": 2, "enable_expert_parallel": True}), ("nemotron-super", {})],
)
def test_tokens_that_come_alone(tmp_path, name, ranks):
    folder = quantized(tmp_path, name, "nvfp4")
    rows, calls = engine.run(folder, job=_counting, **ONE_AT_A_TIME, **ranks)
    expect_from_pretrained(folder, rows)
    layers = anyfp4.Checkpoint(folder).layers.values()
    assert calls == len(engine.PROMPT) * sum(own["op"] == "moe" for own in layers)


def _marking(marks, llm):
    """As a GPU's runner marks the rows that fill a graph's batch."""
    routed = []

    def mark(*_):
        get_forward_context().is_padding = marks

    for name, own in engine.modules_of(llm):
        if name.endswith(".mlp") and hasattr(own, "experts"):
            own.register_forward_pre_hook(mark)
    from_logits = anyfp4.MoE.from_logits
    anyfp4.MoE.from_logits = lambda *own, **named: (
        routed.append(named["padding"] is not None) or from_logits(*own, **named)
    )
    return engine.log_probabilities(llm)[0], routed


def test_a_batch_is_routed_but_for_its_padding():
    marks = torch.arange(len(engine.PROMPT)) >= 20
    whole, routed = engine.run(SPARSE, job=partial(_marking, marks[1:]))
    assert routed == [False]  # Those marks are for another batch.
    expect_from_pretrained(SPARSE, whole)
    rows, routed = engine.run(SPARSE, job=partial(_marking, marks))
    assert routed == [True]
    torch.testing.assert_close(rows[:20], whole[:20])
    assert all(own != other for own, other in zip(rows[20:], whole[20:], strict=True))


@pytest.mark.parametrize(
    "gathering", [{"dp_size": 2}, {"pcp_size": 2}, {"is_sequence_parallel": 1}]
)
def test_batches_from_other_ranks_stay_vllms(gathering):
    alone = {"dp_size": 1, "pcp_size": 1, "is_sequence_parallel": False}
    assert routing.most_tokens(SimpleNamespace(**alone)) > 1
    assert routing.most_tokens(SimpleNamespace(**alone | gathering)) == 1


def _with_our_gates(llm):
    """They are taken only on a GPU."""
    modules = engine.modules_of(llm)
    for name, own in modules:
        if name.endswith(".experts"):
            gates.take_beside(own)
    taken = [
        name for name, own in modules if type(getattr(own, "quant_method", 0)) is gates.GateMethod
    ]
    return engine.log_probabilities(llm)[0], {name.rpartition(".")[2] for name in taken}


@pytest.mark.parametrize(
    ("name", "taken"), [("qwen3-moe", {"gate"}), ("gpt-oss", {"router"}), ("nemotron-super", set())]
)
def test_a_gate_with_16_bit_logits_runs_on_our_kernel(tmp_path, name, taken):
    folder = gpt_oss(tmp_path) if name == "gpt-oss" else quantized(tmp_path, name, "nvfp4")
    rows, names = engine.run(folder, job=_with_our_gates, dtype="bfloat16")
    assert names == taken
    expect_from_pretrained(folder, rows, "bfloat16")


def _routes(llm):
    methods = (getattr(own, "quant_method", None) for _, own in engine.modules_of(llm))
    return any(getattr(own, "is_monolithic", False) for own in methods)


@pytest.mark.parametrize("invariant", [0, 1])
def test_batch_invariance_keeps_one_router_for_all_batches(invariant):
    environment = {"VLLM_BATCH_INVARIANT": str(invariant)}
    assert engine.run(SPARSE, environment=environment, job=_routes) == (not invariant)


def test_the_options_for_a_gpus_routers():
    plain = routing.options_of(FusedTopKRouter(4, 32, "sigmoid", renormalize=False))
    assert plain == {
        "top_k": 4,
        "scoring": "sigmoid",
        "normalize": False,
        "scale": 1,
        "correction_bias": None,
        "groups": 1,
        "top_groups": 1,
    }
    biased = FusedTopKBiasRouter(4, 32, BIAS.bfloat16(), True, 2.5, scoring_func="sqrtsoftplus")
    options = routing.options_of(biased)
    assert (options["scoring"], options["scale"]) == ("sqrt_softplus", 2.5)
    torch.testing.assert_close(options["correction_bias"], BIAS.bfloat16().float(), rtol=0, atol=0)
    grouped = GroupedTopKRouter(4, 32, 8, 3, True, "sigmoid", 2.5, BIAS)
    assert routing.agrees(grouped, routing.options_of(grouped), "cpu")


@pytest.mark.parametrize(
    "make",
    [
        partial(GroupedTopKRouter, 4, 32, 8, 3),
        partial(FusedTopKBiasRouter, 4, 32, hash_indices_table=torch.zeros(9, 4)),
        partial(FusedTopKBiasRouter, 4, 32, BIAS, num_fused_shared_experts=1),
        partial(CPURouter, 4, 32, custom_routing_function=torch.topk),
        partial(type("ModelsOwn", (FusedTopKRouter,), {}), 4, 32),
    ],
)
def test_other_routers_stay_vllms(make):
    assert routing.options_of(make()) is None


@pytest.mark.parametrize("held", [{"routed_scaling_factor": 2}, {"e_score_correction_bias": BIAS}])
def test_a_setting_that_the_router_ignores_is_noticed(held):
    router = CPURouter(4, 32, **held)
    assert not routing.agrees(router, routing.options_of(router), "cpu")
