"""The command line, and the binaries themselves."""

import os
import re
import subprocess

import pytest
import torch
from conftest import FIXTURES, LIBRARY, cli, cli_json

SPARSE = FIXTURES / "qwen3moe-modelopt-nvfp4"


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "config", sorted(FIXTURES.glob("[!r]*/config.json")), ids=lambda p: p.parent.name
)
def test_check_passes(config, device, dtype):
    report = cli_json("check", config.parent, "--device", device, "--dtype", dtype)
    assert report["passed"] and report["layers_passed"] == len(report["layers"]) > 0
    assert (report["device"] == "CPU") == (device == "cpu")


def test_check_fails_where_a_result_is_wrong(editable):
    # The layer's outputs don't fit FP16.
    name = "model.layers.0.self_attn.k_proj"
    copy = editable(SPARSE.name).tensors(lambda t: t[f"{name}.weight_scale_2"].fill_(1e6))
    result = cli("check", copy.folder, "--dtype", "fp16")
    assert result.returncode == 1
    assert f"{name}, 1 token(s): " in result.stdout and "4 of 5 FP4 layers" in result.stdout


def test_bench_checks_each_cell(device):
    shapes = ("--linear", "2048x1024", "--moe", "512,256,8,2,relu2")
    report = cli_json("bench", *shapes, "--format", "mxfp4", "--tokens", "1,3", "--device", device)
    cells = [(cell["op"], cell["tokens"], cell["passed"]) for cell in report["cells"]]
    assert cells == [(op, tokens, True) for op in ("linear", "moe") for tokens in (1, 3)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "subcommand"),
        (("check",), "path is required"),
        (("check", SPARSE, "--tokens", "0"), "--tokens"),
        (("check", SPARSE, "--kernel", "best"), "unknown kernel 'best'"),
        (("plan", SPARSE, "--gpu", "voodoo"), "unknown GPU 'voodoo'"),
        (("plan", SPARSE, "--gpu", "sm_75"), "sm_80 or later"),
        (("plan", SPARSE, "--tp", "0"), "at least 1"),
        (("bench", "--linear", "4096"), "NxK"),
        (("bench", "--linear", "16x24"), "whole scale blocks"),
    ],
)
def test_bad_usage(arguments, cause):
    result = cli(*arguments)
    assert result.returncode == 2 and cause in result.stderr


def test_the_default_device_is_the_gpu_if_there_is_one():
    assert (cli_json("plan", SPARSE)["device"] != "CPU") == torch.cuda.is_available()


def test_h3_a_bare_machine_runs_the_usual_kernels():
    bare = {"PATH": "", "HOME": "/proc", "CUDA_DISABLE_PTX_JIT": "1"}
    bare |= {name: os.environ.get(name, "") for name in ("LD_LIBRARY_PATH", "ANYFP4_TWIN")}
    result = cli("check", SPARSE, "--json", env=bare)
    assert result.returncode == 0
    usual = cli("check", SPARSE, "--json").stdout
    assert re.findall('"kernel": .*', result.stdout) == re.findall('"kernel": .*', usual)
    needed = subprocess.check_output(["readelf", "-d", LIBRARY], text=True)
    assert not re.search(r"NEEDED.*(libcu|libnv|torch|python)", needed)


def test_the_library_exports_only_the_c_api():
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", LIBRARY], text=True)
    header = (FIXTURES.parents[1] / "include/anyfp4/anyfp4.h").read_text()
    assert set(symbols.split()) == set(re.findall(r"^ANYFP4_API [^(]*?(\w+)\(", header, re.M))


@pytest.mark.parametrize(
    "folder",
    [*sorted(FIXTURES.glob("*w4a8*")), FIXTURES / "qwen3moe-modelopt-nvfp4"],
    ids=lambda path: path.name,
)
def test_check_passes_on_fp8_tensor_cores(folder, gpu):
    if cli_json("plan", folder)["image"] != "sm_90":
        pytest.skip("needs an sm_90 GPU")
    report = cli_json("check", folder, "--kernel", "sm90_fp8_128x64")
    assert report["passed"]
    assert {run["precision"] for layer in report["layers"] for run in layer["runs"]} == {"a8"}
