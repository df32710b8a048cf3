"""`vllm serve` with a trained model, which is downloaded."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import engine
import openai
from anyfp4._program import PROGRAM
from anyfp4.pretrained import find_folder


def test_a_server_answers_a_chat_request(tmp_path):
    source, folder = find_folder("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "fp4"
    # vLLM has no kernel of its own for this on a CPU, so an answer can only come from ours.
    subprocess.run([PROGRAM, "quantize", source, folder], check=True)
    port = engine.free_port()
    server = subprocess.Popen(
        [Path(sys.executable).with_name("vllm"), "serve", folder, "--quantization=anyfp4"]
        + ["--host=127.0.0.1", f"--port={port}", "--enforce-eager", "--max-model-len=256"],
        env=os.environ | {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"},
        start_new_session=True,
    )
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    try:
        for _ in range(600):
            assert server.poll() is None
            try:
                client.models.list()
                break
            except openai.APIConnectionError:
                time.sleep(1)
        reply = client.chat.completions.create(
            model=str(folder), messages=messages, temperature=0, max_tokens=16
        )
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()
    assert "Paris" in reply.choices[0].message.content
