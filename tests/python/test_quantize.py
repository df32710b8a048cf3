"""`anyfp4 quantize`, against the producers of the dialects that it writes."""

import json
import re
import resource
import subprocess

import anyfp4
import pytest
import torch
from cases import lose_a_shard
from conftest import BUILD, FIXTURES, Editable, cli, cli_json
from safetensors.torch import save_file
from tiny_models import ARCHITECTURES, as_bytes, dequantize, read_config, read_tensors, write_model

Q = "model.layers.0.self_attn.q_proj"


def quantize(source, out, format="nvfp4", *options):
    return cli_json("quantize", source, out, "--format", format, *options)


@pytest.fixture
def edited(tiny, tmp_path):
    def edit(change, name="qwen3"):
        tensors = read_tensors(tiny.plain(name))
        change(tensors)
        return write_model(tmp_path / "in", tensors, read_config(tiny.plain(name)))

    return edit


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_nvfp4_is_modelopts_byte_for_byte(tiny, name, tmp_path):
    quantize(tiny.plain(name), tmp_path / "out", "nvfp4", "--scales=max")
    ours, theirs = (
        read_tensors(tmp_path / "out"),
        read_tensors(tiny.modelopt(name, "W4A16_NVFP4_CFG")),
    )
    assert set(ours) == set(theirs)
    assert [key for key in ours if as_bytes(ours[key]) != as_bytes(theirs[key])] == []


def test_nvfp4_is_modelopts_at_the_edges(edited, tmp_path):
    tensors = pytest.importorskip("modelopt.torch.quantization.qtensor")
    name = "model.layers.0.self_attn.o_proj.weight"

    def widen(all):
        # Blocks down to where their scales are subnormal and then clamped, ties, and both zeros.
        all[name] *= 2.0 ** -(torch.arange(64)[:, None] % 25)
        all[name][0, :16] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 2) * 0.4375
        all[name][1, :32] = torch.tensor([0.0, -0.0] * 16)

    source = edited(widen)
    quantize(source, tmp_path / "out", "nvfp4", "--scales=max")
    ours = read_tensors(tmp_path / "out")
    codes, *scales = tensors.NVFP4QTensor.quantize(read_tensors(source)[name], 16)
    for suffix, theirs in zip(
        ("", "_scale", "_scale_2"), (codes._quantized_data, *scales), strict=True
    ):
        assert as_bytes(ours[name + suffix]) == as_bytes(theirs), suffix


def test_compressed_tensors_reads_our_mxfp4(tiny, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    quantize(tiny.plain("llama"), tmp_path / "out", "mxfp4")
    options = CompressedTensorsConfig(run_compressed=False)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=options)
    expected = read_tensors(dequantize(tmp_path / "out", tmp_path / "plain"))
    for key, values in expected.items():
        assert torch.equal(theirs.get_parameter(key).float(), values), key

    # And it would have rounded the same way.
    arguments = preset_name_to_scheme("MXFP4A16", ["Linear"]).weights
    weight = read_tensors(tiny.plain("llama"))[f"{Q}.weight"]
    blocks = weight.unflatten(1, (-1, 32))
    scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), arguments)
    assert torch.equal(
        fake_quantize(weight, scale, zero, arguments).float(), expected[f"{Q}.weight"]
    )


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_fused_experts_equal_separate_ones(tiny, edited, tmp_path, format):
    def fuse(tensors):
        for layer in range(2):
            prefix = f"model.layers.{layer}.mlp.experts"
            gate, up, down = (
                torch.stack([tensors.pop(f"{prefix}.{e}.{part}_proj.weight") for e in range(4)])
                for part in ("gate", "up", "down")
            )
            tensors[f"{prefix}.gate_up_proj"] = torch.cat((gate, up), 1)
            tensors[f"{prefix}.down_proj"] = down

    for source, out in ((edited(fuse, "qwen3-moe"), "a"), (tiny.plain("qwen3-moe"), "b")):
        quantize(source, tmp_path / out, format)
    assert len({(tmp_path / out / "model.safetensors").read_bytes() for out in "ab"}) == 1


def test_it_says_what_it_left_and_why(edited, tmp_path):
    def change(tensors):
        tensors["model.layers.1.mlp.experts.3.down_proj.weight"] = torch.ones(64, 24).bfloat16()
        tensors["model.layers.2.mlp.up_proj.weight"] = torch.ones(16, 16).bfloat16()
        tensors["model.odd\x1b[2J.weight"] = torch.ones(16, 16).bfloat16()

    source = edited(change, "qwen3-moe")
    assert quantize(source, tmp_path / "out")["left"] == {
        "lm_head": "embedding or output head",
        "model.embed_tokens": "embedding or output head",
        "model.layers.0.mlp.gate": "router",
        "model.layers.1.mlp.gate": "router",
        "model.layers.1.mlp.experts": "its inputs are not whole blocks of 16",
        "model.layers.2.mlp.up_proj": "not part of the language model itself",
        "model.odd\x1b[2J": "not known to be a linear layer",
    }
    layers = anyfp4.Checkpoint(tmp_path / "out").layers
    assert [layers[f"model.layers.{i}.mlp.experts"]["op"] for i in range(2)] == ["moe", "other"]
    table = cli("quantize", source, tmp_path / "again").stdout
    assert "model.layers.*.mlp.gate " in table and "\x1b" not in table


def test_shards_and_side_files_are_kept(tiny, tmp_path):
    source = tmp_path / "in"
    source.mkdir()
    tensors = read_tensors(tiny.plain("qwen3"))
    shard_of = {key: f"{index % 3}.safetensors" for index, key in enumerate(tensors)}
    for file in set(shard_of.values()):
        save_file({k: v for k, v in tensors.items() if shard_of[k] == file}, source / file)
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    config = read_config(tiny.plain("qwen3")) | {"limit": float("inf"), "quantization_config": None}
    (source / "config.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    (tmp_path / "blob").write_text("words")
    (source / "tokenizer.json").symlink_to(tmp_path / "blob")
    (source / "pytorch_model.bin").write_text("the same weights again")

    out = tmp_path / "new" / "out"
    quantize(source, f"{out}/")
    quantize(tiny.plain("qwen3"), tmp_path / "whole")
    whole = {key: as_bytes(value) for key, value in read_tensors(tmp_path / "whole").items()}
    assert {key: as_bytes(value) for key, value in read_tensors(out).items()} == whole
    assert len(list(out.glob("*.safetensors"))) == 3 and not (out / "pytorch_model.bin").exists()
    assert (
        not (out / "tokenizer.json").is_symlink()
        and (out / "tokenizer.json").read_text() == "words"
    )
    assert read_config(out) | {"quantization_config": None} == config
    assert cli("check", out, "--tokens", "1").returncode == 0


def test_a_matrix_of_zeros_stays_zeros(edited, tmp_path):
    name = "model.layers.0.self_attn.o_proj"
    source = edited(lambda tensors: tensors[f"{name}.weight"].zero_())
    for format in ("nvfp4", "mxfp4"):
        quantize(source, tmp_path / format, format)
        layer = anyfp4.Checkpoint(tmp_path / format).linear(name, device="cpu")
        assert layer(torch.ones(1, 64)).count_nonzero() == 0


@pytest.mark.parametrize("name", [".", "../out"])
def test_an_empty_folder_is_filled_and_stays_itself(tiny, edited, tmp_path, name):
    out = tmp_path / "out"
    (out / "lost+found").mkdir(parents=True)
    out.chmod(0o2750)
    before = out.stat()
    bad = edited(lambda t: t[f"{Q}.weight"].fill_(torch.nan))
    for source, status in ((bad, 2), (tiny.plain("qwen3"), 0)):
        assert [path.name for path in out.iterdir()] == ["lost+found"]
        assert (
            subprocess.run([BUILD / "anyfp4", "quantize", source, name], cwd=out).returncode
            == status
        )
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert not list(out.glob(".*")) and anyfp4.Checkpoint(out).layers[Q]["op"] == "linear"


def test_a_missing_shard_is_noticed_without_an_index(tiny, tmp_path):
    copy = Editable(tiny.plain("qwen3"), tmp_path / "in")
    lose_a_shard(copy)
    result = cli("quantize", copy.folder, tmp_path / "out")
    assert result.returncode == 2 and "shard 1 of" in result.stderr


def test_nothing_is_overwritten(tiny, tmp_path):
    (tmp_path / "kept").write_text("mine")
    for out in (tmp_path, tmp_path / "kept", tiny.plain("qwen3")):
        result = cli("quantize", tiny.plain("qwen3"), out)
        assert result.returncode == 2 and "never overwritten" in result.stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept", "mine")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t[f"{Q}.weight"][3, 5].fill_(torch.nan), f"{Q}.weight: it holds a NaN"),
        (
            lambda t: t.update({f"{Q}.weight": t[f"{Q}.weight"].to(torch.float8_e4m3fn)}),
            "FP8, but has no weight_scale",
        ),
        (lambda t: t.update({f"{Q}.weight": t[f"{Q}.weight"].int()}), "it is I32"),
        (
            lambda t: t.update({f"{Q}.bias": torch.ones(64)}),
            "could not be loaded: .*bias is missing",
        ),
        (lambda t: t.update({f"{Q}.weight_scale": torch.ones(1)}), "two tensors named"),
        (lambda t: [t.pop(key) for key in list(t) if "proj" in key], "no linear layer"),
    ],
)
def test_bad_input_leaves_nothing_behind(edited, tmp_path, change, cause):
    result = cli("quantize", edited(change), tmp_path / "out")
    assert result.returncode == 2 and re.search(cause, result.stderr)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_full_disk_leaves_nothing_behind(tiny, tmp_path):
    result = subprocess.run(
        [BUILD / "anyfp4", "quantize", tiny.plain("qwen3"), tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2 and "can't write" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_quantized_model_is_refused(tmp_path):
    result = cli("quantize", FIXTURES / "qwen3-modelopt-nvfp4", tmp_path / "out")
    assert result.returncode == 2 and "already quantized" in result.stderr
