"""`make fuzz`: seeds a reader from the fixtures, and runs libFuzzer on it."""

import json
import math
import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = sorted(path.parent for path in (ROOT / "tests/fixtures").glob("*/config.json"))
WIDTHS = {"F32": 4, "I32": 4, "I64": 8, "BF16": 2, "F16": 2}


def shrunk_shape(name, dtype, shape):
    if len(shape) > 2 or (name.endswith("bias") and len(shape) == 2):
        return [1, *shape[1:]]
    if len(shape) == 2 and "scale" in name:
        return [32, 2 if dtype == "F8_E4M3" else 1]
    if len(shape) == 2:
        return [32, 32 if dtype in WIDTHS else 16]
    return [32] if name.endswith("pre_quant_scale") else shape


def shrunk_header(folder):
    """A few tensors of each kind, with every size cut so that their data is small."""
    header, end = {}, 0
    for file in folder.glob("*.safetensors"):
        data = file.read_bytes()
        for name, entry in json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]]).items():
            if re.search(r"experts\.(0\.|\D)|q_proj|mlp\d", name):
                dtype = entry["dtype"]
                shape = shrunk_shape(name, dtype, entry["shape"])
                offsets = [end, end := end + WIDTHS.get(dtype, 1) * math.prod(shape)]
                header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    return header


def safetensors_seeds():
    for folder in FIXTURES:
        header, config = shrunk_header(folder), json.loads((folder / "config.json").read_text())
        config = config.get("text_config", {}) | config
        kept = ("model_type", "hidden_act", "quantization_config", "expert_dtype")
        config = {key: config[key] for key in kept if key in config} | {"experts_per_token": 1}
        yield header, config
        yield header, config, {"weight_map": dict.fromkeys(header, "model.safetensors")}


def config_seeds():
    source = (ROOT / "src/model/architectures.cpp").read_text()
    types = re.findall(r'\{"(\w+)", &Model::', source)
    sizes = dict.fromkeys(re.findall(r'size\("(\w+)"\)', source), 64)
    sizes |= {"num_hidden_layers": 4, "hybrid_override_pattern": "M*E-"}
    for folder in FIXTURES:
        files = [folder / "config.json", *folder.glob("hf_quant_config.json")]
        config, *side = (json.loads(file.read_text()) for file in files)
        yield config, *side
        if "moe" in folder.name:
            yield from ((config | sizes | {"model_type": own}, *side) for own in types)


def profile_seeds():
    timing = {"tokens": 64, "tokens_per_expert": 64, "flops": 1e9, "us": 9.5, "estimated_us": 8}
    kernels = {
        "sm120_nvfp4_128x64": {"passed": True, "timings": [timing, timing | {"us": 90}]},
        "sm89_fp8_128x64": {"passed": False, "reason": "it hung"},
    }
    key = {"gpu": "a", "capability": 120, "sm_count": 188, "driver": "b", "build": "c"}
    yield ({"version": 1, **key, "kernels": kernels},)


program, reader, seconds = sys.argv[1:]
corpus = Path(program).parent / reader
corpus.mkdir(exist_ok=True)
for number, files in enumerate(globals()[f"{reader}_seeds"]()):
    texts = (json.dumps(file, separators=(",", ":")) for file in files)
    (corpus / f"seed-{number}").write_text("\n---\n".join(texts))

# The readers' own strings are the keys and values worth trying.
readers = [*ROOT.glob("src/checkpoint/*.cpp"), *ROOT.glob("src/model/*.cpp")]
sources = "".join(path.read_text() for path in readers)
words = {
    *re.findall(r'"[\w.:-]{2,40}"', sources),
    *(f'"{2**bits}"' for bits in (24, 31, 32, 62, 63)),
}
(dictionary := corpus.with_suffix(".dict")).write_text("\n".join(sorted(words)))

options = [f"-dict={dictionary}", f"-max_total_time={seconds}", f"-artifact_prefix={corpus}-"]
with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
    environment = {"ANYFP4_READER": reader, "ANYFP4_CACHE_DIR": folder}
    limits = ["-timeout=20", "-rss_limit_mb=2048", "-max_len=16384"]
    sys.exit(subprocess.call([program, corpus, *options, *limits], env=os.environ | environment))
