"""`vllm serve`. It has no FP4 kernel of its own on a CPU, so an answer can only come from ours."""

import codecs
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import anyfp4
import engine
import openai
import pytest
from anyfp4._hub import find_folder
from anyfp4._program import PROGRAM
from checkpoints import expect_from_pretrained, quantized
from tiny_models import COMMON, write_tokenizer


@contextlib.contextmanager
def serving(folder, *options):
    port = engine.free_port()
    server = subprocess.Popen(
        [Path(sys.executable).with_name("vllm"), "serve", folder, "--quantization=anyfp4"]
        + ["--host=127.0.0.1", f"--port={port}", "--enforce-eager", "--max-model-len=256"]
        + list(options),
        env=os.environ | {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"},
        start_new_session=True,
    )
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    try:
        for _ in range(600):
            assert server.poll() is None
            try:
                client.models.list()
                break
            except openai.APIConnectionError:
                time.sleep(1)
        yield client
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def test_a_server_gives_our_log_probabilities(tmp_path):
    folder, words = quantized(tmp_path, "qwen3-moe", "nvfp4"), COMMON["vocab_size"]
    write_tokenizer(folder)
    # Byte order marks change nothing, not even the model's name.
    for file in folder.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    with serving(folder, "--dtype=float32", f"--max-logprobs={words}") as client:
        reply = client.completions.create(
            model=str(folder),
            prompt=engine.PROMPT,
            max_tokens=1,
            extra_body={"prompt_logprobs": words},
        )
    given = reply.choices[0].prompt_logprobs[1:]
    rows = [[row[str(token)]["logprob"] for token in range(words)] for row in given]
    expect_from_pretrained(folder, rows)


def test_a_trained_model_answers_a_chat_request(tmp_path):
    try:
        source = find_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    except anyfp4.CheckpointError as error:
        pytest.skip(f"the download failed: {error}")
    folder = tmp_path / "fp4"
    subprocess.run([PROGRAM, "quantize", source, folder], check=True)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(folder) as client:
        reply = client.chat.completions.create(
            model=str(folder), messages=messages, temperature=0, max_tokens=16
        )
    assert "Paris" in reply.choices[0].message.content
