"""A shared expert joins the routed ones, wherever that leaves the result as it was."""

import cases
import engine
import pytest
import torch
from checkpoints import expect_from_pretrained, quantized

TENSOR, EXPERT = {"ranks": 2}, {"ranks": 2, "enable_expert_parallel": True}
ADAPTED = {"enable_lora": True, "lora_target_modules": ["down_proj"]}
ONE_AT_A_TIME = {"max_num_batched_tokens": 1, "max_num_seqs": 1}


def _joined(llm):
    """Whether each MoE layer has a shared expert, and how many layers are left of those."""
    layers = engine.our_layers(llm)
    joined = {"shared" in own.unpack() for own in layers.values() if own.experts}
    return engine.log_probabilities(llm)[0], joined, sum("shared" in name for name in layers)


# Its experts have no gate, and its routed ones are multiplied by 2.5. With two ranks, half of a
# shared expert of 96 would leave a piece half empty.
@pytest.mark.parametrize(
    ("width", "options", "joins"),
    [(64, ONE_AT_A_TIME, True), (64, TENSOR, True), (64, EXPERT, True), (96, EXPERT, False)],
    ids=["from-logits", "tp", "ep", "ragged"],
)
def test_nemotron(tmp_path, width, options, joins):
    sizes = {"moe_shared_expert_intermediate_size": width, "n_groups": 2}
    folder = quantized(tmp_path, "nemotron-nano", "nvfp4", **sizes)
    rows, joined, left = engine.run(folder, job=_joined, **options)
    expect_from_pretrained(folder, rows)
    assert (joined, left) == ({joins}, 0 if joins else 4)


@pytest.mark.parametrize("options", [{}, ADAPTED], ids=["plain", "lora"])
def test_llama_4_weighs_only_the_routed_experts_input(options):
    folder = cases.FIXTURES / "llama4-modelopt-nvfp4"
    rows, joined, _ = engine.run(folder, job=_joined, **options)
    expect_from_pretrained(folder, rows)
    assert joined == {not options}


def test_in_fp16_a_scaled_sum_stays_vllms(tmp_path):
    folder = quantized(tmp_path, "nemotron-nano", "nvfp4")
    assert engine.run(folder, job=_joined, dtype=torch.float16)[1:] == ({False}, 4)
