"""Whole models through transformers, against the same models dequantized."""

import shutil
import subprocess
import sys

import anyfp4
import anyfp4.nn
import pytest
import torch
from conftest import FIXTURES, cli_json
from tiny_models import (
    ARCHITECTURES,
    dequantize,
    read_config,
    read_tensors,
    write_deepseek_v4,
    write_gpt_oss,
    write_model,
)
from transformers import AutoModelForCausalLM

TOKENS = torch.randint(3, 128, (2, 12), generator=torch.Generator().manual_seed(1))
SPARSE = FIXTURES / "qwen3moe-modelopt-nvfp4"


def logits_of(model):
    return model(TOKENS.to(model.device), use_cache=False).logits.float().cpu()


def expect_dequantized_logits(folder, plain, device, always_fp16=False, dequantized=0, **options):
    """`dequantized` counts the FP4 modules that aren't linear layers."""
    reference = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32).requires_grad_(
        False
    )
    expected = logits_of(reference)
    dtype = torch.float32 if device == "cpu" and not always_fp16 else torch.float16
    model = anyfp4.from_pretrained(
        folder, None if options else device, "a16", dtype=dtype, **options
    )
    ours = [own for own in model.modules() if isinstance(own, anyfp4.nn.Linear | anyfp4.nn.MoE)]
    assert len(ours) + dequantized == sum(
        own["op"] != "other" for own in anyfp4.Checkpoint(folder).layers.values()
    )
    # A logit lies behind a few dozen roundings that are each this share of it, in either direction.
    # Eight deviations of their sum are under 64 of them. Sums in FP32 round at each step too.
    roundoff = 8 * 2**-24 if dtype == torch.float32 else 2**-11
    tolerance = 64 * roundoff * expected.square().mean().sqrt()
    torch.testing.assert_close(logits_of(model), expected, rtol=0, atol=tolerance)
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_from_modelopt(tiny, name, device, tmp_path):
    folder = tiny.modelopt(name, "NVFP4_DEFAULT_CFG")
    model = expect_dequantized_logits(folder, dequantize(folder, tmp_path), device)
    generated = model.generate(TOKENS[:1].to(device), min_new_tokens=3, max_new_tokens=3)
    assert generated.shape == (1, 15)


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "gpt-oss"])
def test_each_architecture_from_our_mxfp4(tiny, name, device, tmp_path):
    cli_json("quantize", tiny.plain(name), tmp_path / "fp4", "--format", "mxfp4")
    expect_dequantized_logits(
        tmp_path / "fp4", dequantize(tmp_path / "fp4", tmp_path / "plain"), device
    )


def test_gpt_oss_in_its_own_dialect_and_in_ours(tiny, device, tmp_path):
    cli_json("quantize", tiny.plain("gpt-oss"), tmp_path / "ours", "--format", "mxfp4")
    official = write_gpt_oss(tmp_path / "official", tiny.plain("gpt-oss"), tmp_path / "ours")
    plain = dequantize(official, tmp_path / "plain")
    key = "model.layers.1.mlp.experts.gate_up_proj"
    original = read_tensors(tiny.plain("gpt-oss"))[key]
    assert (read_tensors(plain)[key] - original).norm() < 0.125 * original.norm()
    for folder in (official, tmp_path / "ours"):
        expect_dequantized_logits(folder, plain, device)


def test_deepseek_v4_in_its_own_dialect(tiny, device, tmp_path):
    cli_json("quantize", tiny.plain("deepseek-v4"), tmp_path / "ours", "--format", "mxfp4")
    folder = write_deepseek_v4(tmp_path / "official", tiny.plain("deepseek-v4"), tmp_path / "ours")
    assert anyfp4.Checkpoint(folder).dialect == "deepseek-v4"
    # Parts of this model stay in FP32, whatever its dtype.
    for always_fp16 in (False, True):
        expect_dequantized_logits(
            folder, dequantize(folder, tmp_path / "plain"), device, always_fp16
        )


@pytest.mark.parametrize(
    "folder",
    sorted([*FIXTURES.glob("qwen3*"), *FIXTURES.glob("llama4*")]),
    ids=lambda path: path.name,
)
def test_each_dialect(folder, device, tmp_path):
    expect_dequantized_logits(folder, dequantize(folder, tmp_path), device)


@pytest.mark.parametrize(
    ("suffix", "scale"),
    [
        ("weight_scale", torch.linspace(1, 2, 64)[:, None]),
        ("weight_scale", (torch.arange(128) % 3 + 126).to(torch.uint8).view(64, 2)),
        ("weight_scale_inv", torch.tensor([[1.5]])),
    ],
    ids=["rows", "mx", "tiles"],
)
def test_fp8_layers_of_each_kind(tiny, tmp_path, suffix, scale):
    name = "model.layers.1.self_attn.o_proj"
    source = tiny.modelopt("qwen3", "NVFP4_DEFAULT_CFG")
    tensors = {k: v for k, v in read_tensors(source).items() if not k.startswith(name)}
    weight = torch.randn(64, 64).to(torch.float8_e4m3fn)
    tensors |= {f"{name}.weight": weight, f"{name}.{suffix}": scale}
    model = anyfp4.from_pretrained(
        write_model(tmp_path, tensors, read_config(source)), "cpu", dtype=torch.float32
    )
    if scale.dtype == torch.uint8:
        scale = 2.0 ** (scale - 127.0).repeat_interleave(32, 1)
    assert torch.equal(model.get_submodule(name).weight, weight.float() * scale)


def test_the_declared_precision_is_the_default():
    for precision, expected in ((None, "a4"), ("a8", "a8")):
        model = anyfp4.from_pretrained(SPARSE, "cpu", precision)
        assert model.model.layers[0].mlp.experts.layer.precision == expected
        assert {values.dtype for values in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop("model.norm.weight"), "missing, such as model.norm.weight"),
        (
            lambda t: t.update({"model.norm.weight": torch.ones(1)}),
            r"model.norm.weight: it is \[1\]",
        ),
        (
            lambda t: t.pop("model.layers.0.self_attn.q_proj.weight_scale"),
            "FP8, but has no weight_scale",
        ),
        (
            lambda t: t["model.layers.0.self_attn.q_proj.weight_scale"].fill_(torch.nan),
            "holds a NaN",
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused(editable, change, cause):
    with pytest.raises(anyfp4.CheckpointError, match=cause):
        anyfp4.from_pretrained(editable("qwen3moe-modelopt-mixed").tensors(change).folder, "cpu")


@pytest.mark.parametrize(("dtype", "name"), [(torch.int8, "I8"), (torch.float8_e5m2, "F8_E5M2")])
def test_a_layer_in_another_format_is_refused(editable, dtype, name):
    """Cast to the model's dtype, it would run without its scale."""
    key = "model.layers.0.self_attn.q_proj.weight"
    copy = editable("qwen3moe-modelopt-mixed")
    copy.tensors(lambda t: t.update({key: t[key].float().clamp(-100, 100).to(dtype)}))
    with pytest.raises(anyfp4.CheckpointError, match=f"q_proj: .*can't be loaded from {name}"):
        anyfp4.from_pretrained(copy.folder, "cpu")


def test_what_cannot_load_says_why(editable, tiny):
    wider = (
        editable(SPARSE.name).json(lambda config: config.update(moe_intermediate_size=16)).folder
    )
    for folder, cause in (
        (wider, "experts: it is .* but config.json makes it"),
        (tiny.plain("qwen3"), "no FP4 layer"),
        (FIXTURES / "gptoss-original-mxfp4", "transformers has no model for it"),
        ("/no/such/folder", "is no folder"),
    ):
        with pytest.raises(anyfp4.CheckpointError, match=cause):
            anyfp4.from_pretrained(folder, "cpu")
    with pytest.raises(ValueError, match="cuda:99"):
        anyfp4.from_pretrained(SPARSE, "cuda:99")


def test_a_hub_id_is_read_from_the_hubs_cache(tmp_path):
    repository = tmp_path / "models--someone--tiny"
    shutil.copytree(SPARSE, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    model = anyfp4.from_pretrained("someone/tiny", "cpu", cache_dir=tmp_path, local_files_only=True)
    assert torch.equal(logits_of(model), logits_of(anyfp4.from_pretrained(SPARSE, "cpu")))


def test_importing_the_package_imports_neither_torch_nor_transformers():
    check = "import anyfp4, sys; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
