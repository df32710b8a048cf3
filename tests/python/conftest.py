import json
import os
import subprocess
from pathlib import Path

import anyfp4
import pytest
import torch
from cases import FIXTURES, Editable

# The package is imported from a build tree, which also holds the program and the library.
BUILD = Path(anyfp4.__file__).parents[2]
LIBRARY = BUILD / "src" / "libanyfp4.so"

# The tests must not see their user's tuning profile.
os.environ["ANYFP4_CACHE_DIR"] = os.devnull


def pytest_addoption(parser):
    parser.addoption("--all-architectures", action="store_true", help="takes several minutes")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


# A parameter puts it in the test's name, so that `-k cuda` selects all that need a GPU.
@pytest.fixture(params=["cuda"])
def gpu(request):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def cli(*arguments, env=None, most_bytes=None):
    limit = ["prlimit", f"--data={most_bytes}"] if most_bytes else []
    command = [*limit, BUILD / "anyfp4", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=env or os.environ)


def cli_json(*arguments):
    result = cli(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def editable(tmp_path):
    return lambda name: Editable(FIXTURES / name, tmp_path / name)


@pytest.fixture
def takeover(monkeypatch):
    """`anyfp4.enable_transformers()`, for one test."""
    from transformers import PreTrainedModel

    monkeypatch.setattr(
        PreTrainedModel, "from_pretrained", vars(PreTrainedModel)["from_pretrained"]
    )
    anyfp4.enable_transformers()


@pytest.fixture(scope="session")
def tiny(request):
    from tiny_models import Store

    return Store(request.config.cache.mkdir("tiny_models"))


def require_image(image):
    if image not in cli_json("support")["built_images"].split("+"):
        pytest.skip(f"this build has no code for {image}")
