"""These tests need a GPU, and SGLang with its own kernels."""

import os
import sys
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parents[1]
sys.path += [str(TESTS / name) for name in ("sglang", "vllm", "python")]

from installed import METADATA  # noqa: E402

os.environ |= {
    "PYTHONPATH": os.pathsep.join([os.environ.get("PYTHONPATH", ""), METADATA.name]),
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "TIKTOKEN_ENCODINGS_BASE": os.devnull,  # Otherwise it downloads gpt-oss's vocabulary.
}


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
