"""Our experts between the dispatch and the combine of vLLM's own back ends."""

from types import SimpleNamespace

import cases
import engine
import pytest
import torch
from anyfp4._vllm import all_to_all
from checkpoints import expect_from_pretrained
from vllm.model_executor.layers.fused_moe import prepare_finalize

MODELS = [cases.SPARSE, "llama4-modelopt-nvfp4"]  # The second weighs its experts' inputs.


def _experts(llm):
    return [own for name, own in engine.modules_of(llm) if name.endswith(".routed_experts")]


def _with_transports(llm):
    kinds = {type(own.quant_method.moe_kernel.prepare_finalize) for own in _experts(llm)}
    return engine.log_probabilities(llm)[0], [kind.__name__ for kind in kinds]


@pytest.mark.parametrize("name", MODELS)
def test_two_data_parallel_ranks_exchange_their_tokens(name):
    options = {"ranks": 2, "data_parallel_size": 2, "enable_expert_parallel": True}
    rows, transports = engine.run(cases.FIXTURES / name, job=_with_transports, **options)
    assert transports == ["MoEPrepareAndFinalizeNaiveDPEPModular"]
    expect_from_pretrained(cases.FIXTURES / name, rows)


class Widening(prepare_finalize.BatchedPrepareAndFinalize):
    """As DeepEP's low-latency form is: wider than the model, and with anything in unused rows."""

    def prepare(self, a1, *rest, **options):
        batch, scales, meta, *routing = super().prepare(a1, *rest, **options)
        counts = meta.expert_num_tokens[: len(batch), None]
        batch[torch.arange(batch.shape[1]) >= counts] = torch.nan
        return torch.nn.functional.pad(batch, (0, 32), value=torch.nan), scales, meta, *routing

    def finalize(self, output, results, *rest):
        assert (results[..., output.shape[1] :] == 0).all()
        super().finalize(output, results[..., : output.shape[1]], *rest)


def _batch_by_expert():
    """No back end of that form runs on a CPU. With this one, vLLM sums over the ranks itself."""

    def transport_for(layer):
        return Widening(64, layer.local_num_experts, 1, rank=layer.moe_config.ep_rank)

    all_to_all.is_used, all_to_all.transport_for = lambda _: True, transport_for


@pytest.mark.parametrize("name", MODELS)
def test_the_batched_form_on_two_ranks(name):
    options = {"ranks": 2, "enable_expert_parallel": True, "max_num_batched_tokens": 64}
    rows, transports = engine.run(
        cases.FIXTURES / name,
        job=_with_transports,
        before=_batch_by_expert,
        max_num_seqs=1,
        **options,
    )
    assert transports == ["Widening"]
    expect_from_pretrained(cases.FIXTURES / name, rows)


def test_a_back_end_that_our_experts_do_not_suit_is_refused():
    parallel = SimpleNamespace(use_all2all_kernels=True, all2all_backend="deepep_v2")
    with pytest.raises(ValueError, match="doesn't support --all2all-backend deepep_v2"):
        all_to_all.is_used(SimpleNamespace(moe_parallel_config=parallel))
