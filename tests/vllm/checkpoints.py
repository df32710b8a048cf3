"""Tiny checkpoints that are made on the spot, and what `anyfp4.from_pretrained` gives for them."""

import subprocess

import anyfp4
import torch
from anyfp4._program import PROGRAM
from safetensors.torch import save_file
from tiny_models import read_config, read_tensors, write_16_bit, write_gpt_oss, write_model

PROMPT = [(37 * i + 11) % 125 + 3 for i in range(24)]


def expect_from_pretrained(folder, rows, dtype=None):
    expect_from_model(anyfp4.from_pretrained(folder, "cpu", dtype=torch.float32), rows, dtype)


def expect_from_model(model, rows, dtype=None):
    """`rows` hold every token's log-probability after each of the prompt's but the last."""
    expect_from_logits(model(torch.tensor([PROMPT[:-1]]), use_cache=False).logits[0], rows, dtype)


def expect_from_logits(logits, rows, dtype=None):
    actual, expected = torch.tensor(rows), logits.log_softmax(-1)
    size = logits.square().mean().sqrt()
    if dtype == "bfloat16":
        # Two layers put about 40 roundings before a logit, each uniform within 2^-8 of its value.
        # At a hidden size of 64 the tiny models' matrices don't amplify them.
        deviation = size * 40**0.5 * 2**-8 / 3**0.5
        error = (actual - expected).square().mean().sqrt()
        assert error <= deviation, f"{error / deviation:.2f} times what rounding explains"
        tolerance = 6 * deviation
    else:
        tolerance = 64 * 8 * 2**-24 * size  # as in test_pretrained.py
    # The log-probability itself has a few roundings too.
    torch.testing.assert_close(actual, expected, rtol=2**-22, atol=tolerance)


def quantized(folder, name, format, edit=lambda _: None, **changes):
    plain = edited(write_16_bit(folder / "random", name, **changes), folder / "plain", edit)
    subprocess.run([PROGRAM, "quantize", plain, folder / format, "--format", format], check=True)
    return folder / format


def gpt_oss(folder, **changes):
    ours = quantized(folder, "gpt-oss", "mxfp4", num_key_value_heads=2, **changes)
    return write_gpt_oss(folder / "official", folder / "plain", ours)


def edited(source, folder, tensors=lambda _: None, config=lambda _: None):
    contents = read_tensors(source), read_config(source)
    tensors(contents[0])
    config(contents[1])
    return write_model(folder, *contents)


def merge_an_adapter(folder, on_experts, tensors):
    """Writes it as PEFT does."""
    torch.manual_seed(0)
    adapter, rank = {}, 8
    for key, weight in tensors.items():
        module = key.removesuffix(".weight")
        if not module.endswith("_proj") or (".experts." in key and not on_experts):
            continue
        matrices = weight.mT if weight.ndim == 3 else weight[None]
        count, rows, columns = matrices.shape
        a, b = torch.randn(count, rank, columns) / 8, torch.randn(count, rows, rank) * weight.std()
        matrices += b @ a
        if weight.ndim == 3:
            module = module.replace("gate_up_proj", "base_layer").removesuffix(".down_proj")
        pair = {"A": a.flatten(0, 1), "B": b.permute(1, 2, 0).flatten(1).contiguous()}
        adapter |= {f"base_model.model.{module}.lora_{x}.weight": own for x, own in pair.items()}
    save_file(adapter, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"r": 8, "lora_alpha": 8, "target_modules": []}')
