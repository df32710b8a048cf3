"""`cmake --install`, and the C example against what it installs."""

import subprocess

import anyfp4
import torch
from conftest import BUILD, FIXTURES


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_example_builds_with_find_package_and_agrees_with_python(tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    run("cmake", "--install", BUILD, "--prefix", prefix)
    run("cmake", "-S", FIXTURES.parents[1] / "examples", "-B", build, f"-Danyfp4_ROOT={prefix}")
    run("cmake", "--build", build)
    folder, name = FIXTURES / "qwen3moe-modelopt-nvfp4", "model.layers.0.mlp.experts"
    printed = torch.tensor([float(line) for line in run(build / "embed", folder, name).split()])

    moe = anyfp4.Checkpoint(folder).moe(name, device="cpu")
    x, logits = (torch.arange(4.0 * n).sin().view(4, n) for n in (moe.inputs, moe.experts))
    expected = moe(x, *anyfp4.route(logits, top_k=2))
    # The two sines may differ in their last bit.
    torch.testing.assert_close(printed, expected[:, 0], rtol=0, atol=2**-18 * expected.abs().max())
    assert anyfp4.__version__ in run(prefix / "bin" / "anyfp4", "--version")
