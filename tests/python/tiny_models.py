"""Tiny models of each architecture, quantized by the real producers, and dequantized."""

import hashlib
import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

COMMON = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# With every expert chosen, a rounding error can't change a token's routing, and so logits can be
# compared tightly. The weights still differ, so a wrong id shows.
SPARSE = {"num_experts_per_tok": 4, "moe_intermediate_size": 32}
GROUPED = SPARSE | {
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
}
NEMOTRON = GROUPED | {
    "num_hidden_layers": None,
    "layers_block_type": ["mamba", "moe", "attention", "moe"],
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 1,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 64,
}
# fmt: off
ARCHITECTURES = {
    "llama": ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
    "qwen3": ("qwen3", {}),
    "qwen3-moe": ("qwen3_moe", SPARSE | {"num_experts": 4}),
    "qwen3-next": ("qwen3_next", SPARSE | {
        "num_experts": 4, "shared_expert_intermediate_size": 32, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"]}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 4, "sliding_window": 8}),
    "nemotron-nano": ("nemotron_h", NEMOTRON),
    "nemotron-super": ("nemotron_h", NEMOTRON | {"moe_latent_size": 32}),
    "deepseek-v3": ("deepseek_v3", GROUPED | {
        "head_dim": None, "num_key_value_heads": 2, "first_k_dense_replace": 1, "q_lora_rank": 32,
        "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32}),
}
# For the few tests that name them.
OTHERS = {
    "deepseek-v4": ("deepseek_v4", SPARSE | {
        "n_routed_experts": 4, "intermediate_size": None, "q_lora_rank": 32, "o_groups": 2,
        "o_lora_rank": 32, "index_n_heads": 2, "index_head_dim": 32,
        "mlp_layer_types": ["moe", "moe"], "partial_rotary_factor": 0.25}),
    "glm-moe": ("glm4_moe", GROUPED),
}
# fmt: on
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def read_tensors(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}


def as_bytes(tensor):
    return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def write_model(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def read_config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def write_16_bit(folder, name, **changes):
    kind, sizes = (ARCHITECTURES | OTHERS)[name]
    sizes = {key: value for key, value in (COMMON | sizes | changes).items() if value is not None}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes), dtype=torch.bfloat16
    )
    # Large enough that every layer moves the logits, and different from one matrix to the next.
    for key, values in model.named_parameters():
        if "proj" in key or values.ndim == 2:
            values.data.normal_(0, 0.06 + 0.06 * torch.rand(()).item())
    for key, values in model.named_buffers():
        if key.endswith("correction_bias"):
            values.data = torch.rand(values.shape)  # in FP32, as published
    model.save_pretrained(folder)
    return folder


def write_deepseek_v4(folder, plain, ours, fp8=("wq_a", "wo_a")):
    """No CPU program writes it, so our MXFP4 bytes go under its names, beside FP8 attention."""
    ours, tensors = read_tensors(ours), read_tensors(plain)
    for key in list(tensors):
        module = key.removesuffix(".weight")
        if ".experts." in key:
            tensors[key] = ours[f"{key}_packed"].view(torch.int8)
            tensors[f"{module}.scale"] = ours[f"{key}_scale"].view(torch.float8_e8m0fnu)
        elif module.endswith(fp8):
            tensors[key] = (16 * tensors[key]).to(torch.float8_e4m3fn)
            tensors[f"{module}.scale"] = torch.full((1, 1), 1 / 16).to(torch.float8_e8m0fnu)
    declaration = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    config = read_config(plain)
    config |= {"expert_dtype": "fp4", "quantization_config": declaration}
    return write_model(folder, tensors, config)


def write_tokenizer(folder):
    """Its words are w0 to w127, each with a control code behind it."""
    vocabulary = {f"w{i}\a": i for i in range(COMMON["vocab_size"])}
    words = Tokenizer(models.WordLevel(vocabulary, "w0\a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "w7\a {{ messages[0].content }}{% if add_generation_prompt %} w8\a{% endif %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(folder)
    return folder


def write_with_modelopt(folder, source, preset):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokens = torch.arange(64).view(2, 32)
    mtq.quantize(model, getattr(mtq, preset), lambda own: own(tokens, use_cache=False))
    export_hf_checkpoint(model, export_dir=folder)


class Store:
    """Keeps the checkpoints between runs, since the producers are slow to start."""

    def __init__(self, cache):
        self.root = cache / hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]

    def _get(self, name, write):
        folder = self.root / name
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            write(partial)
            partial.rename(folder)
        return folder

    def plain(self, name):
        return self._get(name, lambda folder: write_16_bit(folder, name))

    def modelopt(self, name, preset):
        source = self.plain(name)
        return self._get(
            f"{name}-{preset}", lambda folder: write_with_modelopt(folder, source, preset)
        )


def decode(codes, scales):
    """[..., K / 2] bytes and [..., K / block] scales, as FP32."""
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    codes = codes.view(torch.uint8)
    values = E2M1[torch.stack((codes & 15, codes >> 4), -1).long()]
    return (values.reshape(*scales.shape, -1) * scales.float()[..., None]).flatten(-2)


def dequantize(source, folder):
    """Writes the FP32 model that a checkpoint stands for. It shares no code with the library."""
    stored, tensors = read_tensors(source), {}

    def take_scale(module):
        return stored.pop(
            f"{module}.scale" if f"{module}.scale" in stored else f"{module}.weight_scale"
        )

    # Scales come last, so that their weights have taken them by then.
    for key in sorted(stored, key=lambda key: "scale" in key.rpartition(".")[2]):
        if key not in stored:
            continue
        values, module = stored[key], key.rpartition(".")[0]
        if key.endswith("_blocks"):
            scales = stored.pop(key.replace("_blocks", "_scales"))
            key, values = key.removesuffix("_blocks"), decode(values.flatten(-2), scales).mT
        elif values.dtype == torch.uint8 and values.ndim == 3:
            values = decode(values.mT, stored.pop(f"{key}_weight_scale").mT).mT
            values *= stored.pop(f"{key}_weight_scale_2")
        elif values.dtype in (torch.uint8, torch.int8) and key.endswith(
            ("weight", "weight_packed")
        ):
            key, values = f"{module}.weight", decode(values, take_scale(module))
            values *= stored.pop(f"{module}.weight_scale_2", 1)
            values /= stored.pop(f"{module}.weight_global_scale", 1)
            values *= stored.get(f"{module}.pre_quant_scale", 1)
        elif values.dtype == torch.float8_e4m3fn and key.endswith(".weight"):
            values = values.float() * take_scale(module).float()
        if not key.endswith(
            (
                "input_scale",
                "input_scale_2",
                "input_global_scale",
                "pre_quant_scale",
                "weight_shape",
            )
        ):
            tensors[key] = values.float() if values.is_floating_point() else values
    config = read_config(source)
    config.pop("quantization_config", None)
    return write_model(folder, tensors, config)


def dequantize_like(original, source, folder):
    """The same, under the names and in the layouts of the model that was quantized."""
    decoded, tensors = read_tensors(dequantize(source, folder)), read_tensors(original)
    for key, before in tensors.items():
        if key in decoded:
            after = decoded[key]
        else:  # A stack whose experts became modules.
            block, _, part = key.removesuffix(".weight").replace(".experts.", ".").rpartition(".")
            both = ("gate_proj", "up_proj")
            parts = {"gate_up_proj": both, "input_linear": both, "output_linear": ("down_proj",)}
            names = [f"{block}.experts.{{}}.{own}.weight" for own in parts.get(part, (part,))]
            experts = ([decoded[own.format(e)] for own in names] for e in range(len(before)))
            after = torch.stack([torch.cat(own) for own in experts])
        # Only one way round is within FP4's error, which is a tenth for normal weights.
        ways = (after, after.mT) if after.ndim >= 2 else (after,)
        near = (own for own in ways if own.shape == before.shape)
        tensors[key] = next(
            own for own in near if (own - before).float().norm() <= 0.2 * before.float().norm()
        )
    return write_model(folder, tensors, read_config(original))


def write_gpt_oss(folder, plain, mxfp4):
    """No CPU program writes its dialect, so our MXFP4 bytes go under its names."""
    ours, tensors = read_tensors(mxfp4), read_tensors(plain)
    dequantized = read_tensors(dequantize(mxfp4, folder))
    tensors |= {key: values for key, values in dequantized.items() if "self_attn" in key}

    def stack(prefix, parts, suffix):
        experts = [[ours[f"{prefix}.{e}.{part}.{suffix}"] for part in parts] for e in range(4)]
        return torch.stack([torch.stack(own, 1) for own in experts]).flatten(1, 2)

    for key in [key for key in tensors if key.endswith("_proj")]:
        prefix, _, fused = key.rpartition(".")
        parts = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
        del tensors[key]
        tensors[f"{key}_blocks"] = stack(prefix, parts, "weight_packed").unflatten(-1, (-1, 16))
        tensors[f"{key}_scales"] = stack(prefix, parts, "weight_scale")
    config = read_config(plain) | {"quantization_config": {"quant_method": "mxfp4"}}
    return write_model(folder, tensors, config)
