"""Whatever happens to one tensor of a fixture, the result is the same model or a refusal."""

import shutil

import anyfp4
import numpy as np
import pytest
import torch
from conftest import FIXTURES
from safetensors.torch import save_file
from test_dialects import DECLARED
from test_pretrained import logits_of
from tiny_models import read_tensors


def mutations(tensors, key):
    """Each is the contents of its files."""
    values, rest = tensors[key], {k: v for k, v in tensors.items() if k != key}
    yield "removed", [rest]
    yield "in two files", [tensors, {key: torch.zeros_like(values)}]
    yield "copied", [tensors | {f"{key}_1": values.clone()}]
    yield "renamed", [rest | {f"{key}_1": values}]
    yield "moved", [rest | {key.replace(".0.", ".7.", 1).replace("_proj", "_projx"): values}]
    shape = values.shape[::-1] if values.ndim > 1 else (1, -1)
    yield "reshaped", [rest | {key: values.reshape(shape)}]
    if values.numel() > 1:
        yield "cut", [rest | {key: values[..., : values.shape[-1] // 2].contiguous()}]


def fp4_part(folder):
    """Input scales aren't in it, since a layer without one is a weight-only layer."""
    checkpoint, arrays = anyfp4.Checkpoint(folder), {}
    for matrix in checkpoint.contents["matrices"]:
        name = matrix["name"]
        arrays |= {name: checkpoint.dequantize(name), f"{name}.bias": checkpoint.weight(name).bias}
    return arrays


@pytest.mark.parametrize("name", DECLARED)
def test_one_tensor_changes(name, tmp_path):
    source = FIXTURES / name
    whole_model = name.startswith(("qwen3", "llama4"))  # The other configs are only partial.

    def read(folder):
        arrays = fp4_part(folder)
        if whole_model:
            arrays["logits"] = logits_of(anyfp4.from_pretrained(folder, "cpu", "a16")).numpy()
        return arrays

    expected, tensors = read(source), read_tensors(source)
    for file in source.glob("*config.json"):
        shutil.copy(file, tmp_path)
    refused, wrong = 0, []
    for key in tensors:
        for change, files in mutations(tensors, key):
            for old in tmp_path.glob("*.safetensors"):
                old.unlink()
            for number, own in enumerate(files):
                save_file(own, tmp_path / f"{number}.safetensors")
            try:
                found = read(tmp_path)
            except anyfp4.CheckpointError as error:
                assert str(tmp_path) in str(error)
                refused += 1
                continue
            same = found.keys() == expected.keys()
            if not (same and all(np.array_equal(found[k], expected[k]) for k in expected)):
                wrong.append(f"{key} {change}")
    assert not wrong and refused > len(tensors)
