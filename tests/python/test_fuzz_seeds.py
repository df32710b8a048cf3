"""`make fuzz` takes its seeds from the sources, and CI doesn't run it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[1] / "fuzz/run.py"


@pytest.mark.parametrize(
    ("reader", "part"),
    [("safetensors", "data_offsets"), ("config", '"nemotron_h"'), ("profile", "timings")],
)
def test_each_reader_gets_its_seeds(tmp_path, reader, part):
    (tmp_path / "fuzzer").symlink_to(shutil.which("true"))
    subprocess.run([sys.executable, RUN, tmp_path / "fuzzer", reader, "1"], check=True)
    assert any(part in seed.read_text() for seed in (tmp_path / reader).iterdir())
    assert '"num_experts"' in (tmp_path / f"{reader}.dict").read_text()
