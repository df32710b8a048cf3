"""Times a model in the installed vLLM, with its own kernels and then with ours.

    python bench/serving.py MODEL [--options '{"tensor_parallel_size": 2}']

Each engine has a process and empty compile caches of its own, so its start is a cold one. Prompts
are random tokens, and answers greedy. A decode step's time is the difference between a long answer
and a short one.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ENGINES: dict[str, dict[str, str]] = {"stock": {}, "anyfp4": {"quantization": "anyfp4"}}
CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "HUMMING_CACHE_DIR")
PROMPT, SHORT = 32, 4
KV_CACHE = "KV cache, thousands of tokens"


def start_engine(arguments: argparse.Namespace) -> tuple[Any, dict[str, float]]:
    from vllm import LLM

    longest = max(arguments.prefill + 1, PROMPT + SHORT + arguments.steps)
    options = {
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": longest,
        "max_num_seqs": max(arguments.batches),
        "max_num_batched_tokens": max(longest, PROMPT * max(arguments.batches)),
    }
    start = time.perf_counter()
    llm = LLM(arguments.model, **options | arguments.options | ENGINES[arguments.engine])
    figures = {"Cold start, s": time.perf_counter() - start}
    cache = llm.llm_engine.vllm_config.cache_config
    return llm, figures | {KV_CACHE: cache.num_gpu_blocks * cache.block_size / 1e3}


def time_steps(llm: Any, arguments: argparse.Namespace) -> dict[str, float]:
    from vllm import SamplingParams

    words, chance = range(llm.model_config.get_vocab_size()), random.Random(0)

    def ms(batch: int, prompt: int, answer: int) -> float:
        asked = SamplingParams(max_tokens=answer, temperature=0, ignore_eos=True, detokenize=False)
        times = []
        for _ in range(1 + arguments.repeats):  # The first warms up.
            prompts = [{"prompt_token_ids": chance.choices(words, k=prompt)} for _ in range(batch)]
            start = time.perf_counter()
            llm.generate(prompts, asked, use_tqdm=False)
            times.append(1e3 * (time.perf_counter() - start))
        return statistics.median(times[1:])

    figures = {}
    for batch in arguments.batches:
        longer = ms(batch, PROMPT, SHORT + arguments.steps) - ms(batch, PROMPT, SHORT)
        figures[f"Decode step at batch {batch}, ms"] = longer / arguments.steps
    figures[f"Prefill of {arguments.prefill}, ms"] = ms(1, arguments.prefill, 1)
    return figures


def in_its_own_process(engine: str) -> dict[str, float]:
    """Empty if it fails. vLLM's log goes to stderr."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "figures.json")
        caches = dict.fromkeys(CACHES, folder)
        command = [sys.executable, *sys.argv, f"--engine={engine}", f"--result={result}"]
        subprocess.run(command, env=os.environ | caches, stdout=sys.stderr)
        figures: dict[str, float] = json.loads(result.read_text()) if result.exists() else {}
        return figures


def print_table(results: dict[str, dict[str, float]]) -> None:
    print("| | Stock | anyfp4 | Speed |\n|---|--:|--:|--:|")
    for name in results["stock"] | results["anyfp4"]:
        stock, ours = (results[engine].get(name) for engine in ENGINES)
        cells = ["failed" if own is None else f"{own:.2f}" for own in (stock, ours)]
        speed = f"{stock / ours:.2f}x" if stock and ours and name != KV_CACHE else ""
        print("|", " | ".join([name, *cells, speed]), "|")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("--options", type=json.loads, default={}, help="vLLM's own, as JSON")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--prefill", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--engine", choices=ENGINES, help=argparse.SUPPRESS)
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.engine:
        llm, figures = start_engine(arguments)
        arguments.result.write_text(json.dumps(time_steps(llm, arguments) | figures))
        return 0
    results = {engine: in_its_own_process(engine) for engine in ENGINES}
    print_table(results)
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
