"""What a CPU can't show: SGLang's own routing kernels and CUDA graphs around our layers."""

import random

import pytest
import torch
from checkpoints import expect_from_logits, gpt_oss, quantized
from server import serving
from tiny_models import COMMON, dequantize
from transformers import AutoModelForCausalLM

SIZES = {"head_dim": 128}
ON_A_GPU = [
    *("--dtype=bfloat16", "--attention-backend=triton", "--skip-tokenizer-init"),
    *("--mem-fraction-static=0.5", "--cuda-graph-bs-decode", "1", "8"),
    *("--cuda-graph-bs-prefill", "16", "64"),
]
ANSWER = 4


@pytest.mark.parametrize("name", ["qwen3", "qwen3-moe", "glm-moe", "gpt-oss"])
def test_decoding_matches_the_dequantized_model(tmp_path, name):
    """GLM has a shared expert, and a routed scale, which is ours to apply only on a GPU."""
    if name == "gpt-oss":
        # No text fills this window, since SGLang's Triton attention decodes with one token less.
        folder = gpt_oss(tmp_path, swiglu_limit=7.0, sliding_window=128, **SIZES)
    else:
        folder = quantized(tmp_path, name, "nvfp4", **SIZES)
    plain = dequantize(folder, tmp_path / "dequantized")
    model = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32).requires_grad_(False)
    chance, words = random.Random(0), COMMON["vocab_size"]
    asked = {
        "sampling_params": {"max_new_tokens": ANSWER, "temperature": 0, "ignore_eos": True},
        "return_logprob": True,
        "top_logprobs_num": words,
    }
    with serving(folder, place=ON_A_GPU) as post:
        for batch in (1, 5):  # The second is padded to the size of a graph.
            prompts = [chance.choices(range(3, words), k=12) for _ in range(batch)]
            replies = post("generate", input_ids=prompts, **asked)
            for prompt, reply in zip(prompts, replies, strict=True):
                text = torch.tensor([prompt + reply["output_ids"][:-1]])
                rows = [
                    [own[0] for own in sorted(row, key=lambda own: own[1])]
                    for row in reply["meta_info"]["output_top_logprobs"]
                ]
                logits = model(text, use_cache=False).logits[0, -ANSWER:]
                expect_from_logits(logits, rows, "bfloat16")
