"""vLLM's own code moves our experts between two ranks."""

import copy
from types import SimpleNamespace

import cases
import engine
import torch
from anyfp4._vllm import options
from checkpoints import expect_from_pretrained
from vllm.config import get_current_vllm_config
from vllm.distributed import get_ep_group
from vllm.distributed.eplb.eplb_communicator import TorchDistGlooStagedEplbCommunicator
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

SPARSE = cases.FIXTURES / cases.SPARSE


def _tell_only_the_plugin():
    """vLLM refuses to balance on a CPU."""

    def config():
        own = copy.copy(get_current_vllm_config())
        own.parallel_config = SimpleNamespace(enable_eplb=True, enable_elastic_ep=False)
        return own

    options.get_current_vllm_config = config


def _move_each_expert_along(llm):
    (runner,) = (own for name, own in engine.modules_of(llm) if name.endswith("mlp.experts"))
    layer, group = runner.routed_experts, get_ep_group().cpu_group
    old = torch.arange(layer.global_num_experts)
    new, rows = old.roll(1), runner.get_expert_weights()
    torch.accelerator.current_stream = lambda: SimpleNamespace(synchronize=lambda: None)
    spare, wire = list(map(torch.empty_like, rows)), TorchDistGlooStagedEplbCommunicator(group)
    rearrange_expert_weights_inplace(old[None], new[None], [rows], spare, group, wire)
    stale = engine.log_probabilities(llm)[0]
    # This stands for the router's table of where each expert now is.
    layer.quant_method.apply = lambda layer, x, topk_weights, topk_ids, **_: layer.anyfp4(
        x, new.argsort()[topk_ids], topk_weights
    )
    return stale, *engine.log_probabilities(llm)


def test_experts_that_moved_give_the_same_result():
    asked = {"ranks": 2, "enable_expert_parallel": True, "before": _tell_only_the_plugin}
    stale, rows, precisions = engine.run(SPARSE, job=_move_each_expert_along, **asked)
    expect_from_pretrained(SPARSE, rows)
    assert stale != rows
    assert sorted(precisions.values()) == ["a16", "a4", "a4"]
