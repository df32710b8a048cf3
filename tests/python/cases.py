"""Checkpoints as they turn up, made from the fixtures. Every way in must agree on each."""

import json
import shutil
from pathlib import Path

import anyfp4
import torch
from safetensors.torch import load_file, save_file
from tiny_models import decode, read_config

FIXTURES = Path(__file__).parents[1] / "fixtures"
DENSE, SPARSE = "qwen3-modelopt-nvfp4", "qwen3moe-modelopt-nvfp4"
AWQ, COMPRESSED = "qwen3-modelopt-nvfp4-awq", "qwen3-compressed-tensors-nvfp4"
MIXED = "qwen3moe-modelopt-mixed"
INDEX = "model.safetensors.index.json"
Q, OUT = (f"model.layers.0.self_attn.{letter}_proj" for letter in "qo")
EXPERTS = "model.layers.0.mlp.experts"


class Editable:
    """A copy of a fixture, to be changed."""

    def __init__(self, source, folder):
        self.folder = Path(shutil.copytree(source, folder))
        self.file = self.folder / "model.safetensors"

    def tensors(self, change):
        tensors = {key: value.clone() for key, value in load_file(self.file).items()}
        change(tensors)
        save_file(tensors, self.file)
        return self

    def json(self, change, name="config.json"):
        content = json.loads((self.folder / name).read_text())
        change(content)
        (self.folder / name).write_text(json.dumps(content))
        return self

    def open(self):
        return anyfp4.Checkpoint(self.folder)


def make(case, folder):
    fixture, change, *_ = case
    copy = Editable(FIXTURES / fixture, folder)
    change(copy)
    return copy.folder


def tensors(change):
    return lambda copy: copy.tensors(change)


def without(*names):
    return tensors(lambda own: [own.pop(name) for name in names])


def config(**changes):
    return lambda copy: copy.json(lambda own: own.update(changes))


def weights_of_group(**changes):
    def change(own):
        for group in own["quantization_config"]["config_groups"].values():
            for key, values in changes.items():
                group[key].update(values)

    return lambda copy: copy.json(change)


def declaring(**changes):
    def change(copy):
        copy.json(lambda own: own["quantization_config"].update(changes))
        copy.json(lambda own: own["quantization"].update(changes), "hf_quant_config.json")

    return change


def shard(copy, count=2, index=True, stale=()):
    """`stale` tensors are also in each other shard, as zeros."""
    whole = {key: values.clone() for key, values in load_file(copy.file).items()}
    files = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    places = {key: files[i * count // len(whole)] for i, key in enumerate(sorted(whole))}
    for file in files:
        own = {key: torch.zeros_like(whole[key]) for key in stale}
        save_file(own | {k: whole[k] for k in whole if places[k] == file}, copy.folder / file)
    copy.file.unlink()
    if index:
        (copy.folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def halve_scales(own):
    own[f"{Q}.weight_scale"] = own[f"{Q}.weight_scale"][:, ::2].contiguous()


def append(copy):
    copy.file.write_bytes(copy.file.read_bytes() + b"more")


def bias_all_but_one(copy):
    def add(own):
        for letter in "kvo":
            name = f"model.layers.0.self_attn.{letter}_proj"
            own[f"{name}.bias"] = torch.ones(len(own[f"{name}.weight"]))

    config(attention_bias=True)(copy.tensors(add))


def smooth_all_but_one(own):
    own |= {f"{EXPERTS}.{e}.down_proj.pre_quant_scale": torch.ones(64) for e in (0, 1, 3)}


def lose_a_shard(copy):
    shard(copy, 4, index=False)
    (copy.folder / "model-00001-of-00004.safetensors").unlink()


def keep_both(copy):
    shard(copy)
    shutil.copy(FIXTURES / DENSE / "model.safetensors", copy.file)


# The fixture, the change, and words of the true cause.
DAMAGED = {
    "unknown-limit": (SPARSE, config(expert_swiglu_limit_list=[4]), "expert_swiglu_limit_list"),
    "unknown-clamp": (SPARSE, config(moe_act_clamp=3.5), "moe_act_clamp may change"),
    "half-the-scales": (DENSE, tensors(halve_scales), "declared as nvfp4 in blocks of 16"),
    "bytes-after": (DENSE, append, "4 bytes after its last tensor"),
    "bits-as-text": (
        COMPRESSED,
        weights_of_group(input_activations={"num_bits": "4"}),
        'num_bits must be a whole number, not "4"',
    ),
    "zero-points": (COMPRESSED, weights_of_group(weights={"symmetric": False}), "aren't symmetric"),
    "encoded-scales": (DENSE, declaring(weight_scale_encoding="csf"), "weight_scale_encoding"),
    "constant-experts": (
        SPARSE,
        declaring(moe_sparsity_config={"method": "novice", "num_experts": [3]}),
        "moe_sparsity_config replaces some experts",
    ),
    "no-bias": (DENSE, bias_all_but_one, f"the bias of {Q} is missing"),
    "no-smoothing": (AWQ, without(f"{OUT}.pre_quant_scale"), "pre_quant_scale is missing"),
    "no-experts-smoothing": (SPARSE, tensors(smooth_all_but_one), "2.down_proj.pre_quant_scale is"),
    "no-codes": (DENSE, without(f"{Q}.weight"), rf"its weights \({Q}.weight\) are missing"),
    "no-fp8-scale": (MIXED, without(f"{Q}.weight_scale"), "it is FP8, but has no weight_scale"),
    "no-shard": (DENSE, lose_a_shard, r"shard 1 of model-\*-of-00004.safetensors is missing"),
    "file-and-index": (DENSE, keep_both, "both model.safetensors and"),
}


def number_last(own):
    for key in [key for key in own if key.startswith(EXPERTS)]:
        expert, projection, part = key.removeprefix(f"{EXPERTS}.").split(".")
        own[f"{EXPERTS}.{projection}.{expert}.{part}"] = own.pop(key)


def stack(own):
    for fused, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
        for part in ("weight", "weight_scale", "weight_scale_2", "input_scale"):
            each = [[own.pop(f"{EXPERTS}.{e}.{name}.{part}") for name in parts] for e in range(4)]
            if each[0][0].ndim == 2:
                values = torch.stack([torch.cat(expert) for expert in each])
            else:
                values = torch.tensor(each).squeeze(1)
            key = f"{EXPERTS}.{fused}_{part}".removesuffix("_weight")
            own[key] = values.max() if part == "input_scale" else values


def fp4_values(name, rows):
    """The first rows of q_proj, as FP4 tensors of another name and as what they stand for."""
    own = load_file(FIXTURES / SPARSE / "model.safetensors")
    picked = torch.arange(rows) % 128
    codes, scales = own[f"{Q}.weight"][picked], own[f"{Q}.weight_scale"].view(torch.uint8)[picked]
    scales, scale = scales.view(torch.float8_e4m3fn), own[f"{Q}.weight_scale_2"].clone()
    stored = {"weight": codes, "weight_scale": scales, "weight_scale_2": scale}
    values = decode(codes, scales) * scale
    return {f"{name}.{k}": v for k, v in stored.items()}, {f"{name}.weight": values}


def replacing(name, stored):
    def change(own):
        own |= fp4_values(name, len(own[f"{name}.weight"]))[not stored]

    return tensors(change)


def unquantized(name):
    def change(own):
        values = decode(own[f"{name}.weight"], own.pop(f"{name}.weight_scale"))
        own[f"{name}.weight"] = values * own.pop(f"{name}.weight_scale_2")
        del own[f"{name}.input_scale"]

    return tensors(change)


def ignoring(name):
    return lambda copy: copy.json(lambda own: own["quantization_config"]["ignore"].append(name))


def relabelled(producer, rename):
    """As that producer writes the same weights."""

    def change(copy):
        section = read_config(FIXTURES / f"qwen3-{producer}-nvfp4")["quantization_config"]
        (copy.folder / "hf_quant_config.json").unlink()
        config(quantization_config=section)(copy.tensors(rename))

    return change


def as_quark(own):
    own |= {f"{key}_2": own.pop(key) for key in list(own) if key.endswith("input_scale")}


def as_auto_round(own):
    for name in [key.removesuffix(".input_scale") for key in own if key.endswith("input_scale")]:
        own[f"{name}.weight_packed"] = own.pop(f"{name}.weight")
        own[f"{name}.weight_global_scale"] = 1 / own.pop(f"{name}.weight_scale_2").view(1)
        own[f"{name}.input_global_scale"] = 1 / own.pop(f"{name}.input_scale").view(1)


ATTENTION = [f"model.layers.0.self_attn.{letter}_proj" for letter in "qkvo"]


def only_experts(copy):
    for name in ATTENTION:
        unquantized(name)(copy)
    keys = [f"{name}.weight" for name in ATTENTION]
    copy.tensors(lambda own: own.update({key: own[key].bfloat16() for key in keys}))


def as_minimax(copy):
    """As vLLM reads MiniMax-M3.1, but with no MXFP8 layer, which it can't run on a CPU."""

    def rename(own):
        as_auto_round(own)
        own |= {key: torch.ones(1) for key in own if key.endswith("input_global_scale")}

    only_experts(copy)
    (copy.folder / "hf_quant_config.json").unlink()
    section = {
        "quant_method": "mxfp8",
        "ignored_layers": [*ATTENTION, "model.layers.0.mlp.gate", "lm_head"],
        "moe_quant_algo": "NVFP4",
        "moe_quant_format": "nvfp4-pack-quantized",
        "group_size": 16,
    }
    config(quantization_config=section)(copy.tensors(rename))


def unchanged(_):
    pass


def stale_copies(copy):
    shard(copy, 3, stale=("lm_head.weight", "model.norm.weight", f"{Q}.weight_scale_2"))


# The fixture, the change, and the one that gives the same model in the usual way.
UNUSUAL = {
    "number-last": (SPARSE, tensors(number_last), unchanged),
    "stacked": (SPARSE, tensors(stack), unchanged),
    "quark-experts": (SPARSE, relabelled("quark", as_quark), unchanged),
    "auto-round-experts": (SPARSE, relabelled("autoround", as_auto_round), unchanged),
    "minimax-experts": (SPARSE, as_minimax, only_experts),
    "stale-copies": (SPARSE, stale_copies, unchanged),
    "uncalibrated-expert": (SPARSE, without(f"{EXPERTS}.1.up_proj.input_scale"), unchanged),
    "unlisted-16-bit-layer": (SPARSE, unquantized(OUT), unchanged),
    "16-bit-part-of-qkv": (SPARSE, unquantized(Q), unchanged),
    "ignored-fp4-layer": (SPARSE, ignoring(OUT), unchanged),
    **{
        f"fp4-{kind}": (SPARSE, replacing(name, True), replacing(name, False))
        for kind, name in (
            ("embedding", "model.embed_tokens"),
            ("head", "lm_head"),
            ("router", "model.layers.0.mlp.gate"),
        )
    },
}
