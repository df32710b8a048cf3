"""LoRA on linear layers and experts, against the dequantized model with the adapter merged."""

from functools import partial

import cases
import engine
import pytest
import torch
from checkpoints import edited, expect_from_model, gpt_oss, merge_an_adapter, quantized
from tiny_models import dequantize
from transformers import AutoModelForCausalLM
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.lora.request import LoRARequest

TENSOR, EXPERT = {"ranks": 2}, {"ranks": 2, "enable_expert_parallel": True}


# On a CPU, vLLM has no kernels for an adapter of experts. These take the same arguments.
def _products(x, a, b, adapters, experts):
    """x is [tokens, slots, inputs]. A slot with no adapter or no local expert gets zeros."""
    rows = adapters[:, None], experts
    y = torch.einsum("tsi,tsri,tsor->tso", x, a[rows].to(x), b[rows].to(x))
    return y * ((adapters[:, None] >= 0) & (experts >= 0))[..., None]


def _add_lora_w13(self, y, x, a, b, ids, _weights, expert_map, *_, **__):
    experts, adapters = ids if expert_map is None else expert_map[ids], self.token_lora_indices
    x = x[:, None].expand(-1, ids.shape[1], -1)
    y += torch.cat([_products(x, *own, adapters, experts) for own in zip(a, b, strict=True)], -1)
    return None, experts, None, adapters


def _add_lora_w2(self, y, x, a, b, weights, _sorted, experts, _padded, adapters, *_, **__):
    x = x.unflatten(0, experts.shape)
    y += weights[..., None] * _products(x, a[0], b[0], adapters, experts)


def _supply_kernels():
    PunicaWrapperCPU.add_lora_w13, PunicaWrapperCPU.add_lora_w2 = _add_lora_w13, _add_lora_w2


def _with_and_without(folder, llm):
    adapted = engine.log_probabilities(llm, lora_request=LoRARequest("ours", 1, str(folder)))
    return adapted[0], engine.log_probabilities(llm)[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3-compressed-tensors-nvfp4", TENSOR),
        (cases.SPARSE, {"lora_target_modules": ["qkv_proj", "o_proj"]}),
        (cases.SPARSE, TENSOR),
        (cases.SPARSE, EXPERT),
        ("gpt-oss", {}),
    ],
    ids=["dense", "beside-experts", "tp", "ep", "gpt-oss"],
)
def test_lora_matches_the_merged_model(tmp_path, name, options):
    folder = gpt_oss(tmp_path) if name == "gpt-oss" else cases.FIXTURES / name
    plain = dequantize(folder, tmp_path / "dequantized")
    merge = partial(merge_an_adapter, tmp_path, "lora_target_modules" not in options)
    merged = edited(plain, tmp_path / "merged", merge)
    job = partial(_with_and_without, tmp_path)
    results = engine.run(folder, job=job, before=_supply_kernels, enable_lora=True, **options)
    for saved, rows in zip((merged, plain), results, strict=True):
        model = AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32)
        expect_from_model(model.requires_grad_(False), rows)


def test_experts_that_ranks_share_unequally_are_refused(tmp_path):
    folder = quantized(tmp_path, "qwen3-moe", "nvfp4", moe_intermediate_size=48)
    with pytest.raises(RuntimeError, match="LoRA on experts that are 48 wide, on 2 ranks"):
        engine.run(folder, enable_lora=True, **TENSOR)
