"""Programs written against an earlier release keep working, and what it stored still opens."""

import subprocess
import sys
from pathlib import Path

import pytest
from conftest import LIBRARY

ROOT = Path(__file__).parents[2]
RELEASES = sorted(path for path in (ROOT / "tests" / "releases").iterdir() if path.is_dir())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def expect_output(command, recorded):
    printed = subprocess.check_output(command, text=True).splitlines()
    for line, expected in zip(printed, recorded.read_text().splitlines(), strict=True):
        name, _, rest = expected.partition(": ")
        try:
            numbers = [float(word) for word in rest.split()]
        except ValueError:
            assert line == expected
            continue
        # FP32 sums of 64 products, a few layers deep, which another processor may round otherwise.
        tolerance = 4 * 64 * 2**-24 * max(map(abs, numbers))
        found = [float(word) for word in line.removeprefix(f"{name}: ").split()]
        assert found == pytest.approx(numbers, rel=0, abs=tolerance), name


@each_release
@pytest.mark.parametrize("recompiled", [False, True], ids=["its header", "today's"])
def test_a_c_program(release, recompiled, tmp_path):
    # A copy, or the header beside it would be found first.
    source, program = tmp_path / "program.c", tmp_path / "program"
    source.write_bytes((release / "program.c").read_bytes())
    headers = ROOT / "include" if recompiled else release
    link = [LIBRARY, f"-Wl,-rpath,{LIBRARY.parent}"]
    subprocess.run(
        ["cc", "-Wall", "-Werror", "-I", headers, source, "-o", program, *link], check=True
    )
    expect_output([program, release / "nvfp4"], release / "c.txt")


@each_release
def test_a_python_program(release):
    expect_output([sys.executable, release / "program.py"], release / "python.txt")
