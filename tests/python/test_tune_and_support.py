"""`anyfp4 tune` and `anyfp4 support`."""

import json
import os
import subprocess
import sys

import pytest
import torch
from conftest import BUILD, FIXTURES, cli, cli_json

SPARSE = FIXTURES / "qwen3moe-modelopt-nvfp4"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYFP4_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_tune_verifies_each_kernel_and_saves_what_it_reports(device, cache):
    report = cli_json("tune", "--device", device)
    (saved,) = cache.iterdir()
    if device != "cpu" and "twin" not in report["gpu"]:
        assert [cell["passed"] for cell in report.pop("layers")["cells"]] == 32 * [True]
    assert json.loads(saved.read_text()) == report and report["version"] == 1
    assert all(kernel["passed"] for kernel in report["kernels"].values())
    untimed = [name for name, kernel in report["kernels"].items() if not kernel["timings"]]
    last_resort = "cpu_simd" if device == "cpu" else "sm80_scalar"
    assert untimed == (list(report["kernels"]) if "twin" in report["gpu"] else [last_resort])
    result = cli("check", SPARSE, "--device", device)
    assert (result.returncode, result.stderr) == (0, "")


MAKE_A_LAYER = """
import anyfp4, numpy as np
codes, scales = np.zeros((4096, 2048), np.uint8), np.full((4096, 256), 56, np.uint8)
print(anyfp4.Linear(anyfp4.Weight("nvfp4", codes, scales), "a4").plan(8192).kernel)
"""


@pytest.mark.parametrize("twin", ["sm_110", "sm_120"])
def test_a_fresh_machine_gets_native_kernels_and_checks_once(gpu, cache, tmp_path, twin):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100")
    program = tmp_path / "counting"
    program.write_text(f'#!/bin/sh\necho >> "{tmp_path}/calls"\nexec "{BUILD}/anyfp4" "$@"\n')
    program.chmod(0o755)
    env = os.environ | {"ANYFP4_TWIN": f"{twin},fresh", "ANYFP4_PROGRAM": str(program)}
    command = [sys.executable, "-c", MAKE_A_LAYER]
    started = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for _ in range(8)]
    for process in started:
        assert b"_nvfp4_" in process.communicate()[0]
    assert (tmp_path / "calls").read_text() == "\n"


def test_the_report_names_the_build_and_the_profile_and_times_four_layers(cache):
    result = cli("tune", "--device", "cpu", "--layers")
    rows = [line.split() for line in result.stdout.splitlines() if line.endswith(" ok")]
    cases = ("qwen3-30b", "qwen3-next", "gpt-oss-120b", "nemotron3")
    assert [(row[0], row[4]) for row in rows[1:]] == [(x, n) for x in cases for n in ("1", "16")]
    (saved,) = cache.iterdir()
    assert json.loads(saved.read_text())["build"] in result.stdout
    assert "1 of 1 kernels match" in result.stdout and str(saved) in result.stdout


def test_layers_that_do_not_fit_are_named_and_cost_no_verdict(cache):
    result = cli("tune", "--device", "cpu", "--layers", "--json", most_bytes=1 << 30)
    report = json.loads(result.stdout)
    assert result.returncode == 0 and report["layers"]["passed"]
    assert len(report["layers"]["untimed"]) == 4 and report["kernels"]["cpu_simd"]["passed"]
    assert all("memory" in reason for reason in report["layers"]["untimed"].values())


def test_a_damaged_profile_is_ignored_with_one_warning(cache):
    cli("tune", "--device", "cpu")
    (saved,) = cache.iterdir()
    saved.write_text(saved.read_text()[:50])
    result = cli("check", SPARSE, "--device", "cpu")
    assert result.returncode == 0 and result.stderr.count(f"ignoring the profile {saved}") == 1


def test_a_folder_that_cannot_be_written_loses_only_the_profile():
    result = cli("tune", "--device", "cpu", env=os.environ | {"ANYFP4_CACHE_DIR": "/proc/anyfp4"})
    assert result.returncode == 2 and "/proc/anyfp4" in result.stderr
    assert "cpu_simd" in result.stdout


def test_tune_on_a_missing_gpu_saves_nothing(cache):
    result = cli("tune", "--device", "cuda:99")
    assert result.returncode == 2 and "cuda:99" in result.stderr and not cache.exists()


def test_the_docs_have_the_matrix_that_the_code_prints():
    page = (FIXTURES.parents[1] / "docs/support.md").read_text()
    assert f"\n\n{cli('support', '--markdown').stdout}\n" in page


def test_only_an_h100_and_the_cpu_claim_hardware():
    cells = cli_json("support")["cells"]
    assert len(cells) == 12 * 2 * 3 * 4
    for cell in cells:
        assert (cell["evidence"] == "hardware") == (cell["device"] in ("sm_90", "cpu"))
        is_cutlass = cell["kernels"].startswith("sm100") and "tmem" not in cell["kernels"]
        assert (cell["evidence"] == "compiled") == is_cutlass
