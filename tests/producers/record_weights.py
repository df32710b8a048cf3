"""Records what each fixture means according to its producer's code, in tests/fixtures/expected.

Each file holds every FP4 matrix, dequantized to FP32, and for an MoE layer the output of
transformers' own experts module on those matrices. Nothing here uses anyfp4.
"""

import importlib
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOKENS = 5


def modelopt_matrix(codes, scales, global_scale):
    shape = torch.Size((*codes.shape[:-1], 2 * codes.shape[-1]))
    blocks = {-1: shape[-1] // scales.shape[-1]}
    if global_scale is None:
        tensor = MXFP4QTensor(shape, torch.float32, codes)
        return tensor.dequantize(scale=scales.reshape(-1, 1), block_sizes=blocks)
    tensor = NVFP4QTensor(shape, torch.float32, codes)
    return tensor.dequantize(scale=scales, double_scale=global_scale, block_sizes=blocks)


def unstack(container, gate, up, down):
    """From [E, K, N]."""
    for name, stack in (("gate_proj", gate), ("up_proj", up), ("down_proj", down)):
        for expert, matrix in enumerate(stack):
            yield f"{container}.{expert}.{name}", matrix.T


def modelopt(tensors, config):
    def stack(name):
        codes, scales = (tensors[key].mT.contiguous() for key in (name, f"{name}_weight_scale"))
        return modelopt_matrix(codes, scales, tensors[f"{name}_weight_scale_2"]).mT

    for key, codes in tensors.items():
        module, _, leaf = key.rpartition(".")
        if leaf == "weight" and codes.dtype == torch.uint8:
            scales = tensors[f"{key}_scale"]
            yield module, modelopt_matrix(codes, scales, tensors.get(f"{key}_scale_2"))
        elif leaf == "gate_up_proj":
            yield from unstack(module, *stack(key).chunk(2, -1), stack(f"{module}.down_proj"))


def compressed_tensors(tensors, config):
    """The steps of its decompress(), in FP32 instead of BF16."""
    arguments = QuantizationArgs(
        **config["quantization_config"]["config_groups"]["group_0"]["weights"]
    )
    compressor = NVFP4PackedCompressor if arguments.group_size == 16 else MXFP4PackedCompressor
    for key, codes in tensors.items():
        module, _, leaf = key.rpartition(".")
        if leaf == "weight_packed":
            values = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
            scales = compressor._decompress_scale(tensors[f"{module}.weight_scale"], torch.float32)
            global_scale = tensors.get(f"{module}.weight_global_scale")
            yield module, dequantize(values, scales, args=arguments, global_scale=global_scale)


def gpt_oss(tensors, config):
    container = "model.layers.0.mlp.experts"
    gate_up, down = (
        convert_moe_packed_tensors(
            tensors[f"{container}.{name}_blocks"],
            tensors[f"{container}.{name}_scales"],
            dtype=torch.float32,
        )
        for name in ("gate_up_proj", "down_proj")
    )
    yield from unstack(container, gate_up[..., ::2], gate_up[..., 1::2], down)


def deepseek_v4(tensors, config):
    for key, codes in tensors.items():
        if codes.dtype == torch.int8:
            module = key.removesuffix(".weight")
            scales = tensors[f"{module}.scale"]
            yield module, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


@torch.no_grad()
def run_experts(config, container, weights, tensors):
    kind = config["model_type"].removesuffix("_text")
    names = ("w1", "w3", "w2") if kind == "deepseek_v4" else ("gate_proj", "up_proj", "down_proj")
    count = sum(key.startswith(container) for key in weights) // 3
    gate, up, down = (
        torch.stack([weights[f"{container}.{expert}.{name}"] for expert in range(count)])
        for name in names
    )
    state = {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}
    if kind == "gpt_oss":
        state["gate_up_proj"] = torch.stack([gate, up], 2).flatten(1, 2)
    if kind in ("gpt_oss", "llama4"):
        state = {key: value.mT for key, value in state.items()}
    if kind == "gpt_oss":
        state |= {f"{key}_bias": tensors[f"{container}.{key}_bias"] for key in state}

    modeling = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    settings = {key: value for key, value in config.items() if key != "quantization_config"}
    settings = transformers.AutoConfig.for_model(**settings)
    x = 4 * torch.randn(TOKENS, down.shape[1])
    if kind == "llama4":
        # Its block applies the router weight, so the whole block runs, less the shared expert.
        block = modeling.Llama4TextMoe(settings)
        block.experts.load_state_dict(state)
        scores, logits = block.router(x)
        ids = logits.argmax(-1, keepdim=True)
        y, router_weights = block(x)[0] - block.shared_expert(x), scores.gather(1, ids)
    else:
        name = {"gpt_oss": "GptOss", "qwen3_moe": "Qwen3Moe", "deepseek_v4": "DeepseekV4"}[kind]
        experts = getattr(modeling, f"{name}Experts")(settings)
        experts.load_state_dict(state)
        router_weights, ids = torch.rand(TOKENS, count).topk(2)
        y = experts(x, ids, router_weights)
    return {"moe/x": x, "moe/ids": ids, "moe/weights": router_weights, "moe/y": y}


def record(folder):
    config = json.loads((folder / "config.json").read_text())
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= load_file(shard)
    readers = {
        "modelopt": modelopt,
        "compressed-tensors": compressed_tensors,
        "mxfp4": gpt_oss,
        "fp8": deepseek_v4,
    }
    weights = dict(readers[config["quantization_config"]["quant_method"]](tensors, config))
    containers = {key.rsplit(".", 2)[0] for key in weights if ".experts." in key}
    for container in containers:
        weights |= run_experts(config, container, weights, tensors)
    (FIXTURES / "expected").mkdir(exist_ok=True)
    arrays = {key: value.contiguous().numpy() for key, value in weights.items()}
    np.savez_compressed(FIXTURES / "expected" / folder.name, **arrays)


if __name__ == "__main__":
    for path in sorted(FIXTURES.glob("*/config.json")):
        # The original gpt-oss layout holds the same bytes as transformers' one.
        if not path.parent.name.startswith(("refuse-", "gptoss-original")):
            torch.manual_seed(0)
            record(path.parent)
