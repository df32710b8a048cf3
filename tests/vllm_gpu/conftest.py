"""These tests need a GPU, and vLLM's own wheel."""

import os
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
folders = [str(own) for own in (HERE, HERE.parent / "vllm", HERE.parent / "python")]
sys.path += folders

from installed import METADATA  # noqa: E402

sys.path.append(METADATA.name)
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
