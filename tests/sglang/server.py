"""A real SGLang server on loopback."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time

import requests

SMALL = [
    *("--sampling-backend=pytorch", "--grammar-backend=none"),
    *("--max-total-tokens=512", "--context-length=128", "--skip-server-warmup"),
]
ON_A_CPU = [
    *("--device=cpu", "--attention-backend=torch_native", "--disable-overlap-schedule"),
    *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"),
]


@contextlib.contextmanager
def serving(folder, *options, ranks=1, place=ON_A_CPU):
    """Gives a function that posts to it. If it doesn't start, the error holds its log."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    command = [sys.executable, "-m", "sglang.launch_server", f"--model-path={folder}", *SMALL]
    command += ["--quantization=anyfp4", "--host=127.0.0.1", f"--port={port}", *place, *options]
    key = secrets.token_hex()
    command += [f"--tp-size={ranks}", f"--admin-api-key={key}"]
    cores = "|".join(ranks * [str(min(os.sched_getaffinity(0)))])
    environment = os.environ | {"SGLANG_CPU_OMP_THREADS_BIND": cores}
    session = requests.Session()
    session.trust_env = False
    session.headers["Authorization"] = f"Bearer {key}"

    def post(path, **body):
        reply = session.post(f"http://127.0.0.1:{port}/{path}", json=body, timeout=300)
        return reply.json()

    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            for _ in range(600):
                with contextlib.suppress(requests.ConnectionError):
                    if session.get(f"http://127.0.0.1:{port}/model_info", timeout=60).ok:
                        break
                if server.poll() is not None:
                    raise requests.ConnectionError("it stopped")
                time.sleep(0.5)
            yield post
        except requests.RequestException as error:
            log.seek(0)
            raise RuntimeError(log.read()) from error
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()
