"""Random FP4 checkpoints of well-known models' shapes.

    python bench/random_models.py NAME FOLDER

What this writes is for an engine: it allows 4-bit activations, and its embeddings outweigh all that
the layers add to them. Otherwise attention would make a random model's tokens alike, and they would
all take the same few experts.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

Tensors = dict[str, torch.Tensor]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
# fmt: off
MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-8B": QWEN3 | {
        "model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096,
        "num_key_value_heads": 8, "intermediate_size": 12288},
    "Qwen3-30B-A3B": QWEN3 | {
        "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048,
        "num_key_value_heads": 4, "moe_intermediate_size": 768, "num_experts": 128,
        "num_experts_per_tok": 8, "norm_topk_prob": True},
    "GLM-4.5-Air": {
        "model_type": "glm4_moe", "num_hidden_layers": 46, "hidden_size": 4096,
        "vocab_size": 151552, "num_attention_heads": 96, "head_dim": 128, "attention_bias": True,
        "num_key_value_heads": 8, "intermediate_size": 10944, "moe_intermediate_size": 1408,
        "n_routed_experts": 128, "num_experts_per_tok": 8, "n_shared_experts": 1},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
}
# fmt: on


def config_of(name: str, **changes: Any) -> Any:
    return AutoConfig.for_model(**MODELS[name] | changes, dtype="bfloat16")


def random_bytes(low: int, high: int, *shape: int) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8, device=DEVICE).cpu()


def random_nvfp4(module: str, rows: int, columns: int, for_engine: bool) -> Tensors:
    """Its weights are near 0.02, as those of a new model are, and its scales reach E4M3's top."""
    scales = random_bytes(0x68, 0x78, rows, columns // 16)
    return {
        f"{module}.weight": random_bytes(0, 256, rows, columns // 2),
        f"{module}.weight_scale": scales.view(torch.float8_e4m3fn),
        f"{module}.weight_scale_2": torch.tensor(0.006 / 128),
    } | ({f"{module}.input_scale": torch.tensor(16 / (6 * 448))} if for_engine else {})


def random_gpt_oss_experts(name: str, experts: int, columns: int, rows: int) -> Tensors:
    return {
        f"{name}_blocks": random_bytes(0, 256, experts, rows, columns // 32, 16),
        f"{name}_scales": random_bytes(119, 121, experts, rows, columns // 32),
    }


def random_tensors(
    name: str, shape: torch.Size, config: Any, for_engine: bool
) -> Iterator[Tensors]:
    module, _, last = name.rpartition(".")
    is_gpt_oss = config.model_type == "gpt_oss"
    if len(shape) == 3 and is_gpt_oss:
        yield random_gpt_oss_experts(name, *shape)
    elif len(shape) == 3:
        parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        rows = shape[1] // len(parts)
        for expert in range(shape[0]):
            for part in parts:
                yield random_nvfp4(f"{module}.{expert}.{part}", rows, shape[2], for_engine)
    elif module.endswith("_proj") and last == "weight" and not is_gpt_oss:
        yield random_nvfp4(module, shape[0], shape[1], for_engine)
    elif last == "e_score_correction_bias":
        yield {name: torch.zeros(shape)}
    else:
        spread = 32 if for_engine and module.endswith("embed_tokens") else 0.02
        values = torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) * spread
        yield {name: (values + module.endswith("norm")).cpu()}


def declaration_of(skeleton: Any, for_engine: bool) -> dict[str, Any]:
    if skeleton.config.model_type == "gpt_oss":
        return {"quant_method": "mxfp4"}
    # Only real ones: to vLLM, a dense MLP's "mlp.gate" would name its gate_up_proj too.
    routers = [name for name, _ in skeleton.named_modules() if name.endswith(".gate")]
    return {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4" if for_engine else "W4A16_NVFP4",
        "group_size": 16,
        "ignore": ["lm_head", *routers],
    }


def write_checkpoint(config: Any, folder: Path, for_engine: bool = False) -> None:
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    shard_of: dict[str, str] = {}
    for number, (name, values) in enumerate(skeleton.state_dict().items()):
        made = random_tensors(name, values.shape, config, for_engine)
        tensors = {key: values for own in made for key, values in own.items()}
        save_file(tensors, folder / f"{number}.safetensors")
        shard_of |= dict.fromkeys(tensors, f"{number}.safetensors")
    index = {"metadata": {}, "weight_map": shard_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    added = {
        "architectures": [type(skeleton).__name__],
        "quantization_config": declaration_of(skeleton, for_engine),
    }
    (folder / "config.json").write_text(json.dumps(config.to_dict() | added))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists")
    arguments.folder.mkdir(parents=True)
    fewer = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    write_checkpoint(config_of(arguments.name, **fewer), arguments.folder, for_engine=True)


if __name__ == "__main__":
    main()
