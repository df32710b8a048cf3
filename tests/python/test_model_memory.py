"""`plan`'s answer to "will it fit, and how fast?"."""

import http.server
import json
import os
import subprocess
import sys
import threading

import anyfp4
import architectures
import pytest
from conftest import FIXTURES, cli, cli_json
from test_model_plans import MODELS, summary, write

SPARSE = FIXTURES / "qwen3moe-modelopt-nvfp4"


def memory_of(folder, name, gpu, **options):
    return anyfp4.plan(write(folder, MODELS[name][0]), gpu, **options)["memory"]


@pytest.mark.parametrize(
    ("names", "product", "capability", "gibibytes"),
    [
        (("rtx5090", "NVIDIA GeForce RTX 5090", "5090"), "RTX 5090", 120, 32),
        (("rtx-pro-6000", "pro6000", "sm_120"), "RTX PRO 6000", 120, 96),
        (("spark", "dgx_spark"), "DGX Spark", 121, 128),
        (("H200",), "H200", 90, 141),
        (("h100", "9.0"), "H100", 90, 80),
    ],
)
def test_gpus_by_name(names, product, capability, gibibytes):
    for report in (anyfp4.plan(SPARSE, name) for name in names):
        found = report["device"], report["capability"], report["memory"]["device_bytes"]
        assert found == (product, capability, gibibytes << 30)


def test_an_unknown_name_gets_the_list():
    with pytest.raises(ValueError, match="unknown GPU 'rtx5091'.*RTX 5090"):
        anyfp4.plan(SPARSE, "rtx5091")


def test_a_dense_models_sums(tmp_path):
    memory = memory_of(tmp_path, "Qwen3-8B", "rtx5090")
    weights, vocabulary = 36 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288), 2 * 131072 * 4096
    assert memory["other_bytes"] == 2 * vocabulary and memory["verdict"] == "fits"
    # A row also has its bias and its global scale.
    assert 0 <= memory["fp4_bytes"] - weights * 9 // 16 <= 16 * weights // 4096
    assert memory["read_per_token"] == memory["fp4_bytes"] + vocabulary
    assert memory["most_tokens_per_second"] == pytest.approx(1792e9 / memory["read_per_token"])


@pytest.mark.parametrize(
    ("name", "gpu", "ranks", "verdict", "said"),
    [
        ("DeepSeek-V4-Pro", "pro6000", [], "too large", "does not fit in the 103.08 GB of one RTX"),
        ("DeepSeek-V4-Pro", "b200", ["--ep=8"], "unknown", "not known without"),
        ("gpt-oss-120b", "rtx5090", ["--tp=2"], "tight", "barely fits"),
        ("gpt-oss-120b", "spark", [], "fits", "It fits"),
        ("gpt-oss-120b", "sm_130", [], "unknown", "this GPU's memory"),
    ],
)
def test_the_verdict(tmp_path, name, gpu, ranks, verdict, said):
    command = "plan", write(tmp_path, MODELS[name][0]), "--gpu", gpu, *ranks
    assert cli_json(*command)["memory"]["verdict"] == verdict
    assert said in cli(*command).stdout


def test_expert_parallelism_deals_out_whole_experts(tmp_path):
    folder = write(tmp_path, MODELS["Qwen3-235B"][0])
    for tp, ep, experts, width in (
        (1, 8, 16, 1536),
        (8, 8, 16, 1536),
        (8, 2, 64, 384),
        (3, 3, 43, 1536),
    ):
        report = anyfp4.plan(folder, "h100", tp=tp, ep=ep)
        assert summary(report, "experts") == (94, 4096, width, experts, 8, "swiglu")
        assert summary(report, "q_proj") == (94, -(-8192 // tp), 4096)
    for options, cause in (({"tp": 2, "ep": 3}, "must divide"), ({"ep": 256}, "128 experts")):
        with pytest.raises(ValueError, match=cause):
            anyfp4.plan(folder, "h100", **options)


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa", "minimax_m3_vl"])
def test_a_config_gives_the_layers_that_transformers_saves(name, tmp_path):
    def rows(report):
        # transformers saves MiniMax-M3's dense layers under the name of its sparse ones.
        return sorted(
            json.dumps(own).replace("block_sparse_moe", "mlp") for own in report["layers"]
        )

    architectures.build(name).bfloat16().save_pretrained(tmp_path / "in")
    cli_json("quantize", tmp_path / "in", tmp_path / "fp4")
    from_tensors = anyfp4.plan(tmp_path / "fp4", "h100")
    (tmp_path / "fp4" / "model.safetensors").unlink()
    assert rows(anyfp4.plan(tmp_path / "fp4", "h100")) == rows(from_tensors)


def test_fp8_layers_count_a_byte_for_a_weight(editable):
    folder = editable("qwen3moe-modelopt-mixed").folder
    exact = anyfp4.plan(folder, "h100")["memory"]["other_bytes"]
    (folder / "model.safetensors").unlink()
    # A config leaves out norms and scalars.
    assert 0 < exact - anyfp4.plan(folder, "h100")["memory"]["other_bytes"] < 2000


class Hub(http.server.BaseHTTPRequestHandler):
    """Has one model, and gives only the start of its weights."""

    def do_GET(self):
        name, status = self.path.partition("?")[0].rpartition("/")[2], 200
        files = [own.name for own in SPARSE.iterdir()]
        if "/tree/" in self.path:
            body = json.dumps([{"type": "file", "path": f, "size": 1, "oid": "0"} for f in files])
        elif self.path.startswith("/api/models/someone/tiny"):
            siblings = [{"rfilename": own} for own in files]
            body = json.dumps({"id": "someone/tiny", "sha": "a" * 40, "siblings": siblings})
        else:
            status, body = (200, (SPARSE / name).read_bytes()) if name in files else (404, "")
        body = body.encode() if isinstance(body, str) else body
        if name == "model.safetensors" and self.command == "GET":
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status, body = 206, body[first : last + 1]
        self.send_response(status)
        error = "EntryNotFound" if "someone/tiny" in self.path else "RepoNotFound"
        headers = {"Content-Length": len(body), "ETag": f'"{name}"', "X-Repo-Commit": "a" * 40}
        for header in (headers | ({"X-Error-Code": error} if status == 404 else {})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


def test_a_hub_id_is_planned_without_its_weights(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        hub |= {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        found, missing = (
            subprocess.run(
                [sys.executable, "-m", "anyfp4", "plan", "--gpu", "thor", name, "--json"],
                env=os.environ | hub,
                capture_output=True,
                text=True,
            )
            for name in ("someone/tiny", "someone/else")
        )
        server.shutdown()
    assert found.returncode == 0, found.stderr
    assert json.loads(found.stdout) == anyfp4.plan(SPARSE, "thor")
    assert not list(tmp_path.rglob("*.safetensors"))
    assert missing.returncode == 2 and "someone/else is no folder" in missing.stderr
