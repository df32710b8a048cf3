"""Writes the tiny gpt-oss, DeepSeek-V4 and MIXED_PRECISION checkpoints in tests/fixtures."""

import copy
import json
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import MXFP4QTensor
from safetensors.torch import save_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
HIDDEN, INTERMEDIATE, EXPERTS = 96, 64, 4


def write(name, config, shards):
    folder = FIXTURES / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    if len(shards) > 1:
        index = {"weight_map": {key: file for file, tensors in shards.items() for key in tensors}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def mxfp4(*shape):
    """Large enough that the activations' limits come into play."""
    weights = torch.randn(shape) * torch.rand(*shape[:-1], 1) * 1.5
    quantized, scales = MXFP4QTensor.quantize(weights.bfloat16(), 32)
    return quantized._quantized_data, scales.reshape(*shape[:-1], -1)


def gpt_oss():
    """No CPU program writes either layout, so ModelOpt's MXFP4 bytes go under their names."""
    tensors = {"router.weight": torch.randn(EXPERTS, HIDDEN).bfloat16()}
    for name, rows, columns in (
        ("gate_up_proj", 2 * INTERMEDIATE, HIDDEN),
        ("down_proj", HIDDEN, INTERMEDIATE),
    ):
        codes, scales = mxfp4(EXPERTS, rows, columns)
        tensors[f"experts.{name}_blocks"] = codes.reshape(*scales.shape, 16)
        tensors[f"experts.{name}_scales"] = scales
        tensors[f"experts.{name}_bias"] = torch.randn(EXPERTS, rows).bfloat16()
    sizes = {
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "vocab_size": 256,
        "swiglu_limit": 7.0,
    }
    config = {
        "model_type": "gpt_oss",
        "hidden_act": "silu",
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "quantization_config": {"quant_method": "mxfp4"},
    }
    renamed = {f"model.layers.0.mlp.{key}": value for key, value in tensors.items()}
    write("gptoss-mxfp4", config | sizes, {"model.safetensors": renamed})

    original = {"block.0.mlp.gate.weight": tensors["router.weight"]}
    for mlp, name in (("mlp1", "gate_up_proj"), ("mlp2", "down_proj")):
        original[f"block.0.mlp.{mlp}_weight.blocks"] = tensors[f"experts.{name}_blocks"]
        original[f"block.0.mlp.{mlp}_weight.scales"] = tensors[f"experts.{name}_scales"]
        original[f"block.0.mlp.{mlp}_bias"] = tensors[f"experts.{name}_bias"]
    config = sizes | {"num_experts": EXPERTS, "experts_per_token": 2}
    write("gptoss-original-mxfp4", config, {"model.safetensors": original})


def deepseek_v4():
    """In two shards, which part each matrix from its scales."""
    weights = {
        "layers.0.ffn.gate.weight": torch.randn(EXPERTS, HIDDEN).bfloat16(),
        "layers.0.attn.wkv.weight": torch.randn(128, HIDDEN).to(torch.float8_e4m3fn),
    }
    scales = {"layers.0.attn.wkv.scale": torch.ones(1, 1).to(torch.float8_e8m0fnu)}
    wide = (INTERMEDIATE, HIDDEN)
    for expert in range(EXPERTS):
        for name, shape in (("w1", wide), ("w3", wide), ("w2", wide[::-1])):
            codes, exponents = mxfp4(*shape)
            module = f"layers.0.ffn.experts.{expert}.{name}"
            weights[f"{module}.weight"] = codes.view(torch.int8)
            scales[f"{module}.scale"] = exponents.view(torch.float8_e8m0fnu)
    config = {
        "model_type": "deepseek_v4",
        "expert_dtype": "fp4",
        "hidden_act": "silu",
        "hidden_size": HIDDEN,
        "moe_intermediate_size": INTERMEDIATE,
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 1,
        "swiglu_limit": 10.0,
        "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    }
    shards = {
        "model-00001-of-00002.safetensors": weights,
        "model-00002-of-00002.safetensors": scales,
    }
    write("deepseekv4-mxfp4", config, shards)


def mixed_precision():
    """FP8 q, k and v; BF16 o; NVFP4 experts; a weight-only NVFP4 head."""
    config = transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        vocab_size=256,
        hidden_size=HIDDEN,
        moe_intermediate_size=INTERMEDIATE,
        num_experts=EXPERTS,
        num_experts_per_tok=2,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    recipe = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    rules = recipe["quant_cfg"]
    nvfp4 = next(rule["cfg"] for rule in rules if rule["quantizer_name"] == "*weight_quantizer")
    for side in ("weight", "input"):
        fp8 = {"num_bits": (4, 3), "axis": None}
        rules.append({"quantizer_name": f"*self_attn.[qkv]_proj.{side}_quantizer", "cfg": fp8})
    rules.append({"quantizer_name": "*o_proj*", "enable": False})
    rules.append({"quantizer_name": "lm_head.weight_quantizer", "cfg": nvfp4})
    mtq.quantize(model, recipe, lambda calibrated: calibrated(torch.randint(256, (4, 32))))
    folder = FIXTURES / "qwen3moe-modelopt-mixed"
    export_hf_checkpoint(model, export_dir=folder)
    (folder / "generation_config.json").unlink(missing_ok=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    gpt_oss()
    deepseek_v4()
    mixed_precision()
