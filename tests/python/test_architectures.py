"""Each architecture in transformers' two tables is quantized, loaded and saved again.

A part of them runs by default, and all with `--all-architectures`.
"""

import anyfp4
import anyfp4.nn
import pytest
import torch
from architectures import CANNOT_BE_BUILT, TYPES, build
from conftest import cli_json
from model_inputs import inputs_for, logits_of
from tiny_models import as_bytes, dequantize_like, read_tensors

# One for each way that a model has of being different.
PART = {
    "deepseek_v32": "reads a layer's weight",
    "falcon": "has a Linear of its own",
    "gemma4": "spells top-k otherwise",
    "gpt2": "Conv1D",
    "granitemoe": "stacks under other names",
    "hunyuan_v1_moe": "gives top-k as a list",
    "jamba": "its initializing reads its layers",
    "kimi_k25": "a vision tower on DeepSeek-V3",
    "minimax_m3_vl": "joins gate and up",
    "mistral3": "is only in the table for images",
    "qwen3_5_moe": "is in both tables",
    "qwen3_vl_moe": "transposes its stacks",
    "step3p7": "stacks gate and up apart",
    "zamba": "ties whole layers",
}
# Their routed experts stay in 16 bits.
EXPERTS_LEFT = {
    "aria",
    "aria_text",
    "dbrx",
    "ernie4_5_vl_moe",
    "inkling_mm_model",
    "jetmoe",
    "longcat_flash",
}


def pytest_generate_tests(metafunc):
    everything = metafunc.config.getoption("all_architectures")
    metafunc.parametrize("name", TYPES if everything else sorted(PART))


def rounding_error(model, inputs, logits):
    """Sums in FP32 are off by about eight roundings, and models magnify that very differently. So
    each weight is given such an error, and the bound is four times what that does."""
    for values in model.parameters():
        values.data *= 1 + 8 * 2**-24 * torch.randn_like(values)
    return 4 * (logits_of(model, inputs) - logits).abs().max()


def test_logits_are_the_dequantized_models(name, tmp_path):
    if name in CANNOT_BE_BUILT:
        pytest.skip(CANNOT_BE_BUILT[name])
    original = build(name)
    inputs = inputs_for(name, original)
    original.save_pretrained(tmp_path / "in")
    left = cli_json("quantize", tmp_path / "in", tmp_path / "fp4")["left"]
    experts = [key for key, why in left.items() if "expert" in why or ".experts" in key]
    assert bool(experts) == (name in EXPERTS_LEFT), left

    plain = dequantize_like(tmp_path / "in", tmp_path / "fp4", tmp_path / "plain")
    reference = type(original).from_pretrained(plain)
    expected = logits_of(reference, inputs)
    model = anyfp4.from_pretrained(tmp_path / "fp4", "cpu")
    assert type(model) is type(original)
    assert any(isinstance(own, anyfp4.nn.Linear) for own in model.modules())
    assert model.num_parameters() == original.num_parameters()
    tolerance = rounding_error(reference, inputs, expected)
    torch.testing.assert_close(logits_of(model, inputs), expected, rtol=0, atol=tolerance)
    assert (logits_of(original, inputs) - expected).abs().max() > 10 * tolerance, "FP4 doesn't show"

    model.save_pretrained(tmp_path / "saved")
    saved, read = (read_tensors(tmp_path / own) for own in ("saved", "fp4"))
    assert saved.keys() == read.keys()
    assert [key for key in read if as_bytes(saved[key]) != as_bytes(read[key])] == []
