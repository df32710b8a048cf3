"""These tests need SGLang, which `make test-sglang` sets up to run on a CPU."""

import os
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]
sys.path.append(str(TESTS / "python"))

from installed import METADATA, declare  # noqa: E402

declare("without_sinks", "0", {"sglang.srt.plugins": {"without_sinks": "without_sinks:register"}})
folders = [METADATA.name, str(TESTS / "sglang" / "stubs")]
os.environ |= {
    "PYTHONPATH": os.pathsep.join([os.environ.get("PYTHONPATH", ""), *folders]),
    "ANYFP4_CACHE_DIR": os.devnull,
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_NCCL_SO_PATH": os.devnull,  # Otherwise it finds torch's, and wants GPUs.
    "SGLANG_USE_CPU_ENGINE": "1",
    "TIKTOKEN_ENCODINGS_BASE": os.devnull,  # Otherwise it downloads gpt-oss's vocabulary.
    "TORCHDYNAMO_DISABLE": "1",
}
