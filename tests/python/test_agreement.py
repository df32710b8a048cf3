"""`plan`, `check`, `Checkpoint` and `from_pretrained` read a folder alike."""

import codecs
import json

import anyfp4
import cases
import pytest
import torch
from conftest import FIXTURES, cli
from test_pretrained import expect_dequantized_logits, logits_of
from tiny_models import dequantize

COMMANDS = (("plan", "--gpu", "sm_90"), ("check", "--device", "cpu", "--tokens", "1"))
SIZE_AS_TEXT = (cases.DENSE, cases.config(hidden_size="128"), "hidden_size must be a whole number")


@pytest.mark.parametrize(
    "case", [*cases.DAMAGED.values(), SIZE_AS_TEXT], ids=[*cases.DAMAGED, "size-as-text"]
)
def test_damage_is_refused_for_one_reason(case, tmp_path):
    folder = cases.make(case, tmp_path / "model")
    errors = set()
    for read in (anyfp4.Checkpoint, anyfp4.plan, lambda own: anyfp4.from_pretrained(own, "cpu")):
        with pytest.raises(anyfp4.CheckpointError, match=case[2]) as raised:
            read(folder)
        errors.add((2, f"anyfp4: {raised.value}\n"))
    for command in COMMANDS:
        result = cli(*command, folder)
        errors.add((result.returncode, result.stderr))
    assert len(errors) == 1 and str(folder) in errors.pop()[1]


@pytest.mark.parametrize("name", cases.UNUSUAL)
def test_an_unusual_checkpoint_is_the_usual_model(name, device, tmp_path):
    fixture, _, usual = cases.UNUSUAL[name]
    folder = cases.make(cases.UNUSUAL[name], tmp_path / "model")
    plain = dequantize(cases.make((fixture, usual), tmp_path / "usual"), tmp_path / "plain")
    expanded = name in ("fp4-embedding", "fp4-router")
    expect_dequantized_logits(folder, plain, device, dequantized=expanded)
    layers = anyfp4.Checkpoint(folder).layers
    assert layers[cases.EXPERTS] == anyfp4.Checkpoint(FIXTURES / fixture).layers[cases.EXPERTS]
    for command in COMMANDS:
        result = cli(*command, folder, "--json")
        assert result.returncode == 0, result.stderr
        listed = {own["name"].replace("*", "0") for own in json.loads(result.stdout)["layers"]}
        assert cases.EXPERTS in listed and listed <= set(layers)


def test_byte_order_marks_change_nothing(editable):
    copy = editable(cases.SPARSE)
    cases.shard(copy)
    (copy.folder / "generation_config.json").write_text('{"max_new_tokens": 5}')
    for file in copy.folder.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    model, clean = (
        anyfp4.from_pretrained(own, "cpu") for own in (copy.folder, FIXTURES / cases.SPARSE)
    )
    assert torch.equal(logits_of(model), logits_of(clean))
    assert model.generation_config.max_new_tokens == 5
    assert model.name_or_path == str(copy.folder)


def test_a_bias_that_only_the_model_knows_of_is_missed(editable):
    copy = editable(cases.DENSE)
    cases.config(model_type="starcoder2", use_bias=True)(copy)
    with pytest.raises(anyfp4.CheckpointError, match="its bias is missing"):
        anyfp4.from_pretrained(copy.folder, "cpu")


def test_a_convolution_in_fp4_dequantizes(editable):
    stored, expected = cases.fp4_values("patches", 12)
    shaped = {key: v.view(3, 4, -1) if v.ndim == 2 else v for key, v in stored.items()}
    checkpoint = editable(cases.SPARSE).tensors(lambda own: own.update(shaped)).open()
    (matrix,) = (own for own in checkpoint.contents["matrices"] if own["name"] == "patches")
    assert (matrix["shape"], matrix["linear"]) == ([3, 4, 128], False)
    assert torch.equal(
        torch.from_numpy(checkpoint.dequantize("patches")), expected["patches.weight"]
    )
