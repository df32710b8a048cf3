"""Each of SGLang's models renames, fuses and shards weights in its own way."""

import re
import subprocess

import anyfp4
import architectures
import numpy as np
import pytest
from anyfp4._program import PROGRAM
from loaded import load
from tiny_models import dequantize_like, read_config, read_tensors, write_model

ALTERNATING = {"layer_types": 2 * ["linear_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096}
# Published configs have keys that SGLang reads and transformers doesn't write.
CONFIGS = {
    "deepseek_v3": {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    | {"rope_parameters": YARN | {"rope_theta": 1e4}},
    "ernie4_5_moe": {},
    "glm4v_moe": {},
    "granitemoehybrid": {},
    "lfm2_moe": {},
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True},
    "mixtral": {},
    "nemotron_h": {"mamba_n_groups": 1},
    "olmoe": {},
    "phi3": {},
    "qwen2_moe": {},
    "qwen3_5_moe_text": ALTERNATING | {"full_attention_interval": 2},
    "qwen3_next": ALTERNATING | {"full_attention_interval": 2},
}


def write_both(folder, name, keep=lambda key: True, **changes):
    """A tiny model in FP4, and dequantized."""
    config = architectures.tiny_config(name)
    config.update(changes)
    architectures.build(name, config).save_pretrained(folder / "saved")
    tensors = {key: own for key, own in read_tensors(folder / "saved").items() if keep(key)}
    original = write_model(folder / "original", tensors, read_config(folder / "saved"))
    subprocess.run([PROGRAM, "quantize", original, folder / "fp4"], check=True)
    return folder / "fp4", dequantize_like(original, folder / "fp4", folder / "plain")


@pytest.mark.parametrize(
    ("name", "implementation"),
    [*((name, "auto") for name in CONFIGS), ("qwen2_moe", "transformers")],
)
def test_modules_are_those_of_the_dequantized_model(name, implementation, tmp_path):
    fp4, plain = write_both(tmp_path, name, **CONFIGS[name])
    found, ours = load(fp4, quantization="anyfp4", model_impl=implementation)
    expected, _ = load(plain, model_impl=implementation)
    assert found.keys() == expected.keys()
    experts = {key.removesuffix(".outputs") for key in found if key.endswith(".outputs")}
    assert experts < set(ours)
    for key, values in expected.items():
        # A weight is rounded with its scales. An expert sums up to 96 terms twice, in FP32.
        roundings = 2 * 96 if key.endswith(".outputs") else 2
        tolerance = roundings * 2**-24 * np.abs(values).max()
        np.testing.assert_allclose(found[key], values, 0, tolerance, False, key)


def test_experts_in_a_module_of_the_models_own_are_refused(tmp_path):
    """They would get no weights, and it would serve from whatever their memory held."""
    fp4, _ = write_both(tmp_path, "afmoe", lambda key: "shared" not in key, num_shared_experts=0)
    with pytest.raises(anyfp4.CheckpointError, match="experts: the engine has them in a module"):
        load(fp4, quantization="anyfp4")


@pytest.mark.parametrize(("name", "expanded"), [("phi3", []), ("olmo", ["16"])])
def test_layers_that_stay_sglangs_are_reported(name, expanded, tmp_path, capfd):
    """OLMo doesn't tell the four projections in each layer's attention of the quantization."""
    load(write_both(tmp_path, name)[0], quantization="anyfp4")
    assert re.findall(r"Expanding (\d+) FP4 matrices", capfd.readouterr().err) == expanded
