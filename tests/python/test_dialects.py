"""The same weights give the same result whoever exported them."""

import json

import anyfp4
import cases
import numpy as np
import pytest
import torch
from conftest import FIXTURES
from safetensors.torch import load_file, save_file

# The dialect, and the precision that the checkpoint declares for its last layer but the head.
DECLARED = {
    "deepseekv4-mxfp4": ("deepseek-v4", "a8"),
    "gptoss-mxfp4": ("gpt-oss", "a16"),
    "gptoss-original-mxfp4": ("gpt-oss", "a16"),
    "llama4-modelopt-nvfp4": ("modelopt", "a4"),
    "qwen3-autoround-mxfp4": ("auto-round", "a4"),
    "qwen3-autoround-nvfp4": ("auto-round", "a4"),
    "qwen3-compressed-tensors-mxfp4a16": ("compressed-tensors", "a16"),
    "qwen3-compressed-tensors-nvfp4": ("compressed-tensors", "a4"),
    "qwen3-modelopt-nvfp4": ("modelopt", "a4"),
    "qwen3-modelopt-nvfp4-awq": ("modelopt", "a4"),
    "qwen3-modelopt-w4a16-nvfp4": ("modelopt", "a16"),
    "qwen3-modelopt-w4a8-mxfp4": ("modelopt", "a8"),
    "qwen3-modelopt-w4a8-nvfp4": ("modelopt", "a8"),
    "qwen3-quark-mxfp4": ("quark", "a4"),
    "qwen3-quark-nvfp4": ("quark", "a4"),
    "qwen3moe-modelopt-mixed": ("modelopt", "a4"),
    "qwen3moe-modelopt-nvfp4": ("modelopt", "a4"),
    "qwen3moe-modelopt-w4a8-mxfp4": ("modelopt", "a8"),
}
WITH_EXPERTS = [name for name in DECLARED if not name.startswith("qwen3-")]
Q_PROJ = "model.layers.0.self_attn.q_proj"


def recorded(name):
    """What tests/producers/record_weights.py got from the producer's code."""
    arrays = dict(np.load(FIXTURES / "expected" / f"{name.replace('-original', '')}.npz"))
    if "original" in name:
        return {key.replace("model.layers", "block"): value for key, value in arrays.items()}
    return arrays


def fp4_layers(checkpoint):
    return {name: layer for name, layer in checkpoint.layers.items() if layer["op"] != "other"}


@pytest.mark.parametrize("name", DECLARED)
def test_weights_equal_the_producers(name):
    checkpoint = anyfp4.Checkpoint(FIXTURES / name)
    matrices = {key: value for key, value in recorded(name).items() if "/" not in key}
    count = sum(
        3 * v["experts"] if v["op"] == "moe" else 1 for v in fp4_layers(checkpoint).values()
    )
    assert count == len(matrices)
    tensors = load_file(next((FIXTURES / name).glob("*.safetensors")))

    for module, expected in matrices.items():
        weight = checkpoint.weight(module)
        again = anyfp4.Linear(weight, device="cpu")(np.eye(weight.shape[1], dtype=np.float32)).T
        linear = checkpoint.linear(module, precision="a16", device="cpu")
        bias = linear(np.zeros(linear.inputs, np.float32))
        ours = linear(np.eye(linear.inputs, dtype=np.float32)).T
        assert np.array_equal(again, ours)
        if f"{module}.pre_quant_scale" in tensors:
            expected = expected * tensors[f"{module}.pre_quant_scale"].float().numpy()
        # Each side rounds to FP32 at most three times.
        tolerance = 6 * 2.0**-24 * (np.abs(expected) + np.abs(bias[:, None]))
        assert (np.abs(ours - (expected + bias[:, None])) <= tolerance).all(), module
        assert (np.abs(checkpoint.dequantize(module) - expected) <= tolerance).all(), module


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_experts_equal_transformers(name):
    checkpoint = anyfp4.Checkpoint(FIXTURES / name)
    (layer,) = (key for key, value in checkpoint.layers.items() if value["op"] == "moe")
    arrays = recorded(name)
    moe = checkpoint.moe(layer, precision="a16", device="cpu")
    y = moe(arrays["moe/x"], arrays["moe/ids"], arrays["moe/weights"])
    # Both sides are FP32 sums of up to 192 terms, through two layers.
    tolerance = 2 * 192 * 2.0**-24 * np.abs(arrays["moe/y"]).max()
    np.testing.assert_allclose(y, arrays["moe/y"], rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", DECLARED)
def test_layers_default_to_the_declared_precision(name):
    checkpoint = anyfp4.Checkpoint(FIXTURES / name)
    key, layer = list(fp4_layers(checkpoint).items())[-1]
    load = checkpoint.moe if layer["op"] == "moe" else checkpoint.linear
    assert (checkpoint.dialect, load(key, device="cpu").precision) == DECLARED[name]
    assert load(key, precision="a16", device="cpu").precision == "a16"


def write_flat(folder, quantization, tensors):
    """One 16 x 16 layer of ones, under whichever of the names is given None."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    ones = torch.full((16, 8), 0x22, dtype=torch.uint8)
    tensors = {key: ones if v is None else torch.tensor(v) for key, v in tensors.items()}
    tensors["weight_scale"] = torch.ones(16, 1).to(torch.float8_e4m3fn)
    save_file({f"p.{key}": value for key, value in tensors.items()}, folder / "model.safetensors")
    return anyfp4.Checkpoint(folder)


def outputs(linear, first=1.0):
    values = set()
    for tokens in (1, 9, 64, 1000):
        x = torch.ones(tokens, 16, dtype=torch.float16, device=linear.device)
        x[:, 0] = first
        values |= set(linear(x).flatten().tolist())
    return values


def test_b1_inverted_global_scale(tmp_path, device):
    modelopt = write_flat(
        tmp_path / "a", {"quant_algo": "NVFP4"}, {"weight": None, "weight_scale_2": 0.25}
    )
    compressed = write_flat(
        tmp_path / "b",
        {"quant_method": "compressed-tensors"},
        {"weight_packed": None, "weight_global_scale": [4.0]},
    )
    assert outputs(modelopt.linear("p", device=device)) == {4}
    assert outputs(compressed.linear("p", device=device)) == {4}


def test_b3_a_layer_with_no_input_scale_is_weight_only(tmp_path, device):
    tensors = {"weight": None, "weight_scale_2": 1.0}
    linear = write_flat(tmp_path / "a", {"quant_algo": "nvfp4"}, tensors).linear("p", device=device)
    assert linear.precision == "a16"
    assert outputs(linear, first=1.125) == {16.125}


def test_b5_an_input_multiplier_is_applied(tmp_path, device):
    tensors = {"weight": None, "weight_scale_2": 1.0, "pre_quant_scale": [2.0] * 16}
    checkpoint = write_flat(tmp_path / "a", {"quant_algo": "NVFP4_AWQ"}, tensors)
    assert outputs(checkpoint.linear("p", device=device)) == {32}


def test_b4_each_layer_of_a_mixed_model_has_its_own_format():
    checkpoint = anyfp4.Checkpoint(FIXTURES / "qwen3moe-modelopt-mixed")
    kinds = {key: (v["format"], v.get("precision")) for key, v in checkpoint.layers.items()}
    assert kinds["lm_head"] == ("nvfp4", "a16")
    assert kinds["model.layers.0.mlp.experts"] == ("nvfp4", "a4")
    assert kinds[Q_PROJ] == ("F8_E4M3", None)
    assert kinds["model.layers.0.self_attn.o_proj"] == ("BF16", None)
    with pytest.raises(anyfp4.CheckpointError, match="q_proj: this layer is F8_E4M3, not FP4"):
        checkpoint.linear(Q_PROJ)


def test_tensors_decide_the_format_where_the_exclusion_list_is_incomplete(editable):
    def unquantize(tensors):
        for key in [key for key in tensors if key.startswith(Q_PROJ)]:
            del tensors[key]
        tensors[f"{Q_PROJ}.weight"] = torch.ones(128, 128, dtype=torch.bfloat16)

    assert (
        editable("qwen3-modelopt-nvfp4").tensors(unquantize).open().layers[Q_PROJ]["op"] == "other"
    )


def test_a6_experts_that_lack_input_scales_load(editable, device):
    def uncalibrate(tensors):
        prefix = "model.layers.0.mlp.experts"
        del tensors[f"{prefix}.0.up_proj.input_scale"]
        tensors[f"{prefix}.1.down_proj.input_scale"] = torch.tensor(0.0)
        tensors[f"{prefix}.2.gate_proj.input_scale"] = torch.tensor(1e-40)

    name, layer = "qwen3moe-modelopt-nvfp4", "model.layers.0.mlp.experts"
    x = torch.randn(3, 128).to(device, torch.bfloat16)
    routing = torch.tensor([[0, 1], [2, 3], [1, 2]], device=device), torch.rand(3, 2, device=device)
    expected = anyfp4.Checkpoint(FIXTURES / name).moe(layer, device=device)(x, *routing)
    moe = editable(name).tensors(uncalibrate).open().moe(layer, device=device)
    assert torch.equal(moe(x, *routing), expected)


def test_stacked_modelopt_gpt_oss_alternates_gate_and_up(editable, device):
    # Llama-4's stacks, with their halves interleaved and called gpt-oss.
    container = "model.layers.0.feed_forward.experts"

    def interleave(tensors):
        for key in (f"{container}.gate_up_proj", f"{container}.gate_up_proj_weight_scale"):
            halves = tensors[key].view(torch.uint8).chunk(2, -1)
            tensors[key] = torch.stack(halves, -1).flatten(-2).view(tensors[key].dtype)

    name = "llama4-modelopt-nvfp4"
    copy = editable(name).tensors(interleave).json(lambda c: c.update(model_type="gpt_oss"))
    for module in (f"{container}.3.gate_proj", f"{container}.3.up_proj"):
        ours = copy.open().linear(module, device="cpu")(np.eye(128, dtype=np.float32))
        np.testing.assert_allclose(ours.T, recorded(name)[module], rtol=6 * 2.0**-24)
        (packed,) = copy.open().linear(module, device=device).unpack()
        usual = anyfp4.Checkpoint(FIXTURES / name).weight(module)
        view = copy.open().weight(module)
        assert np.array_equal(view.codes, usual.codes) and np.array_equal(view.scales, usual.scales)
        assert np.array_equal(packed.codes.cpu(), usual.codes)
        assert np.array_equal(packed.scales.cpu().view(torch.uint8), usual.scales)


def test_fused_projections_equal_separate_ones():
    checkpoint = anyfp4.Checkpoint(FIXTURES / "qwen3-modelopt-nvfp4")
    names = [f"model.layers.0.self_attn.{letter}_proj" for letter in "qkv"]
    x = torch.randn(5, 128)
    separate = torch.cat([checkpoint.linear(name, device="cpu")(x) for name in names], -1)
    assert torch.equal(checkpoint.linear(names, device="cpu")(x), separate)


def test_minimaxs_placeholders_are_not_taken_for_input_scales(tmp_path):
    checkpoint = anyfp4.Checkpoint(cases.make(cases.UNUSUAL["minimax-experts"], tmp_path / "model"))
    assert (checkpoint.dialect, checkpoint.layers[cases.EXPERTS]["precision"]) == ("minimax", "a4")
    assert checkpoint.weight(f"{cases.EXPERTS}.0.up_proj").input_scale is None


def test_minimaxs_other_layers_are_mxfp8(editable):
    torch.manual_seed(0)
    codes = torch.randn(128, 128).to(torch.float8_e4m3fn)
    scales = torch.randint(118, 124, (128, 4), dtype=torch.uint8)
    cases.as_minimax(copy := editable(cases.SPARSE))
    stored = {f"{cases.OUT}.weight": codes, f"{cases.OUT}.weight_scale_inv": scales}
    model = anyfp4.from_pretrained(copy.tensors(lambda own: own.update(stored)).folder, "cpu")
    expected = codes.float() * (2.0 ** (scales.float() - 127)).repeat_interleave(32, 1)
    assert torch.equal(model.get_submodule(cases.OUT).weight.float(), expected)
