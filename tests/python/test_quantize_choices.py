"""What `anyfp4 quantize` takes, and how it chooses modules and scales."""

import json

import anyfp4
import architectures
import pytest
import torch
from conftest import cli, cli_json
from tiny_models import E2M1, as_bytes, decode, read_config, read_tensors, write_model

OUT = "model.layers.0.self_attn.o_proj.weight"


def bytes_of(folder):
    return {key: as_bytes(own) for key, own in read_tensors(folder).items()}


def fp4_layers(folder):
    return {name for name, own in anyfp4.Checkpoint(folder).layers.items() if own["op"] != "other"}


def test_the_search_finds_the_best_of_nine_scales(tiny, tmp_path):
    tensors = read_tensors(tiny.plain("qwen3"))
    # Down to blocks whose scales are subnormal, and one of zeros.
    tensors[OUT] *= 2.0 ** -(torch.arange(64)[:, None] % 20)
    tensors[OUT][3, :16] = 0
    source = write_model(tmp_path / "in", tensors, read_config(tiny.plain("qwen3")))
    cli_json("quantize", source, tmp_path / "search")
    cli_json("quantize", source, tmp_path / "max", "--scales", "max")
    searched, plain = read_tensors(tmp_path / "search"), read_tensors(tmp_path / "max")
    assert searched[f"{OUT}_scale_2"] == plain[f"{OUT}_scale_2"]
    blocks = tensors[OUT].double().unflatten(1, (-1, 16)) / plain[f"{OUT}_scale_2"]

    def errors(own):
        return (decode(own[OUT], own[f"{OUT}_scale"]).view_as(blocks) - blocks).square().sum(-1)

    tried = plain[f"{OUT}_scale"].view(torch.uint8).int()[..., None] + torch.arange(-2, 7)
    scales = tried.clamp(1, 0x7E).byte().view(torch.float8_e4m3fn).double()
    distances = blocks[:, :, None, :, None] - scales[..., None, None] * E2M1
    least = distances.square().amin(-1).sum(-1).amin(-1)
    # It compares in FP32, where a difference from a weight 50 times its size keeps 18 bits.
    torch.testing.assert_close(errors(searched), least, rtol=2**-16, atol=0)
    assert errors(searched).sum() < 0.85 * errors(plain).sum()


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["--ignore", "layers.1", "--ignore", "[qkv]_proj"],
         {"0.mlp.experts", "0.self_attn.o_proj"}),
        (["--only", "*.experts"], {"0.mlp.experts", "1.mlp.experts"}),
        (["--only=experts,o_proj", "--ignore=1.mlp.experts.2,0.self_attn"],
         {"0.mlp.experts", "1.self_attn.o_proj"}),
    ],
)  # fmt: skip
def test_ignore_and_only(tiny, tmp_path, options, kept):
    left = cli_json("quantize", *options, tiny.plain("qwen3-moe"), tmp_path)["left"]
    assert fp4_layers(tmp_path) == {f"model.layers.{own}" for own in kept}
    assert left["model.layers.1.self_attn.q_proj"].startswith(options[0][:6])
    anyfp4.from_pretrained(tmp_path, "cpu")
    # An engine that goes by the config finds the same layers.
    from_tensors = anyfp4.plan(tmp_path, "cpu")["packed_bytes"]
    (tmp_path / "model.safetensors").unlink()
    assert anyfp4.plan(tmp_path, "cpu")["packed_bytes"] == from_tensors


@pytest.mark.parametrize("option", ["--ignore", "--only"])
def test_a_mistyped_glob_is_refused(tiny, tmp_path, option):
    result = cli("quantize", tiny.plain("qwen3"), tmp_path / "out", option, "q_proj,proj")
    assert result.returncode == 2 and f"{option} 'proj' matches no module" in result.stderr
    assert list(tmp_path.iterdir()) == []


# The name of its scales, their block, and what the config declares.
FP8_KINDS = {
    "tiles": ("weight_scale_inv", (24, 48), {"quant_method": "fp8", "weight_block_size": [24, 48]}),
    "rows": ("weight_scale", (1, 999), {"quant_method": "compressed-tensors"}),
    "whole": ("weight_scale", (999, 999), {"quant_method": "modelopt", "quant_algo": "FP8"}),
}


@pytest.mark.parametrize("kind", FP8_KINDS)
def test_an_fp8_source_gives_what_its_values_would(tiny, tmp_path, kind):
    suffix, block, declared = FP8_KINDS[kind]
    plain, config = read_tensors(tiny.plain("qwen3-moe")), read_config(tiny.plain("qwen3-moe"))
    fp8 = plain | {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}
    for key in [key for key in plain if "_proj" in key or key == "lm_head.weight"]:
        module, shape = key.removesuffix(".weight"), plain[key].shape
        scales = 0.01 + 0.01 * torch.rand(-(-shape[0] // block[0]), -(-shape[1] // block[1]))
        spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        fp8[key] = (64 * plain[key]).to(torch.float8_e4m3fn)
        fp8 |= {f"{module}.{suffix}": scales.squeeze(), f"{module}.input_scale": torch.ones(())}
        fp8 |= {f"{module}.{suffix}": scales} if kind == "tiles" else {}
        plain[key] = fp8[key].float() * spread[: shape[0], : shape[1]]
    plain["lm_head.weight"] = plain["lm_head.weight"].bfloat16()
    source = write_model(tmp_path / "fp8", fp8, config | {"quantization_config": declared})
    if kind == "whole":
        (source / "hf_quant_config.json").write_text(json.dumps({"quantization": declared}))
    for format in ("nvfp4", "mxfp4"):
        ours, expected = tmp_path / format, tmp_path / f"expected-{format}"
        summary = cli_json("quantize", source, ours, "--format", format)
        wide = write_model(tmp_path / "wide", plain, config)
        assert summary["left"] == cli_json("quantize", wide, expected, "--format", format)["left"]
        assert bytes_of(ours) == bytes_of(expected)
        assert read_config(ours) == read_config(expected) | {"source_quantization_config": declared}
        assert anyfp4.Checkpoint(ours).layers == anyfp4.Checkpoint(expected).layers


@pytest.mark.parametrize("fp8", [False, True])
def test_stacks_give_the_same_either_way_round(tmp_path, fp8):
    """Qwen3-VL-MoE is published as [experts, inputs, outputs]."""
    model = architectures.build("qwen3_vl_moe")
    config = model.config.to_dict()
    for name, turn in (("usual", lambda own: own), ("turned", lambda own: own.mT)):
        torch.manual_seed(0)
        tensors = model.state_dict()
        for key in [key for key in tensors if key.endswith("_proj")]:
            if fp8:
                tensors[f"{key}_scale_inv"] = turn(0.5 + torch.rand(4, 2, 4))
                tensors[key] = tensors[key].to(torch.float8_e4m3fn)
            tensors[key] = turn(tensors[key])
        cli_json("quantize", write_model(tmp_path / "in", tensors, config), tmp_path / name)
    assert "model.language_model.layers.0.mlp.experts" in fp4_layers(tmp_path / "turned")
    assert bytes_of(tmp_path / "usual") == bytes_of(tmp_path / "turned")


def test_experts_that_could_not_be_loaded_are_left(tiny, tmp_path):
    plain = tiny.plain("qwen3-moe")
    tensors = read_tensors(plain) | {"model.conv.weight": torch.ones(4, 4, 4)}
    config = read_config(plain) | {"hidden_act": "tanh"}
    source = write_model(tmp_path / "in", tensors, config)
    left = cli_json("quantize", source, tmp_path / "out")["left"]
    assert "'tanh' is not supported" in left["model.layers.0.mlp.experts"]
    assert "model.conv.weight" in left
    anyfp4.from_pretrained(tmp_path / "out", "cpu")
