"""`pip install` on a machine that has none of the libraries. `make test-install` runs this."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HEADERS = {
    "CLI11": "CLI/CLI.hpp",
    "fmt": "fmt/format.h",
    "hwy": "hwy/highway.h",
    "nlohmann_json": "nlohmann/json.hpp",
}
WITHOUT_THE_SYSTEMS = [f"CMAKE_DISABLE_FIND_PACKAGE_{package}=ON" for package in HEADERS]
# Optimizing would double the time.
SETTINGS = ["ANYFP4_GPU_IMAGES=", "CMAKE_CXX_FLAGS_RELEASE=-DNDEBUG", *WITHOUT_THE_SYSTEMS]

sys.path.append(str(ROOT / "tests" / "python"))


@pytest.fixture
def environment(tmp_path):
    """The compiler meets these headers after the build's own, but before the system's."""
    for header in HEADERS.values():
        path = tmp_path / "hidden" / header
        path.parent.mkdir(parents=True)
        path.write_text("#error This machine has no copy of its own.\n")
    return os.environ | {"CPLUS_INCLUDE_PATH": str(tmp_path / "hidden"), "PYTHONPATH": ""}


def test_the_installed_command_checks_a_model_and_generates_text(tmp_path, environment):
    from tiny_models import write_16_bit, write_tokenizer

    def run(*command):
        options = {"env": environment, "cwd": tmp_path, "text": True}
        return subprocess.check_output(list(map(str, command)), **options)

    site = tmp_path / "site"
    settings = [f"--config-settings=cmake.define.{setting}" for setting in SETTINGS]
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, *settings, ROOT)
    for program in ("anyfp4", "libanyfp4.so"):
        needed = run("ldd", site / "anyfp4" / program)
        assert "libgomp" in needed and "hwy" not in needed and "fmt" not in needed

    environment["PYTHONPATH"] = str(site)
    run(sys.executable, "-c", "import anyfp4_vllm")
    anyfp4 = site / "bin" / "anyfp4"
    run(anyfp4, "quantize", write_tokenizer(write_16_bit(tmp_path / "plain", "qwen3-moe")), "fp4")
    assert "10 of 10 FP4 layers match" in run(anyfp4, "check", "fp4")
    answer = run(anyfp4, "generate", "fp4", "w5", "--max-new-tokens=4", "--temperature=0")
    assert len(answer.split()) == 4


def test_a_failed_fetch_names_the_way_out(tmp_path, environment):
    # This Python has no client, and pip may not look for one.
    environment |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}
    settings = [*SETTINGS, f"Python_EXECUTABLE={sys.executable}"]
    command = [shutil.which("cmake"), "-S", ROOT, "-B", tmp_path, *(f"-D{s}" for s in settings)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    said = " ".join(result.stderr.split())
    assert result.returncode != 0
    assert "cli11 2.4.2 could not be fetched" in said and "py-rattler" in said
    assert "Debian has it in libcli11-dev" in said
