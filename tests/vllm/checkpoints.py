"""Tiny checkpoints that are made on the spot, and what `anyfp4.from_pretrained` gives for them."""

import subprocess

import anyfp4
import torch
from anyfp4._program import PROGRAM
from engine import PROMPT
from tiny_models import read_config, read_tensors, write_16_bit, write_gpt_oss, write_model


def expect_from_pretrained(folder, rows, dtype=None):
    expect_from_model(anyfp4.from_pretrained(folder, "cpu", dtype=torch.float32), rows, dtype)


def expect_from_model(model, rows, dtype=None):
    """`rows` hold every token's log-probability after each of the prompt's but the last."""
    logits = model(torch.tensor([PROMPT[:-1]]), use_cache=False).logits[0]
    # The bound of test_pretrained.py, and a few roundings of the log-probability itself.
    roundoff = 2**-8 if dtype == "bfloat16" else 8 * 2**-24
    tolerance = 64 * roundoff * logits.square().mean().sqrt()
    torch.testing.assert_close(
        torch.tensor(rows), logits.log_softmax(-1), rtol=2**-22, atol=tolerance
    )


def quantized(folder, name, format, edit=lambda _: None, **changes):
    plain = edited(write_16_bit(folder / "random", name, **changes), folder / "plain", edit)
    subprocess.run([PROGRAM, "quantize", plain, folder / format, "--format", format], check=True)
    return folder / format


def gpt_oss(folder):
    ours = quantized(folder, "gpt-oss", "mxfp4", num_key_value_heads=2)
    return write_gpt_oss(folder / "official", folder / "plain", ours)


def edited(source, folder, tensors=lambda _: None, config=lambda _: None):
    contents = read_tensors(source), read_config(source)
    tensors(contents[0])
    config(contents[1])
    return write_model(folder, *contents)
