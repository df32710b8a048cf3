"""`plan` on configs written here from the published models' sizes."""

import json

import anyfp4
import pytest
from conftest import FIXTURES, cli, require_image

GPUS = [f"sm_{number}" for number in (80, 86, 87, 89, 90, 100, 103, 110, 120, 121)]
NVFP4 = {"quant_algo": "NVFP4", "ignore": ["*lm_head"]}
ONLY_EXPERTS = {"quant_algo": "NVFP4", "ignore": ["*lm_head", "*.self_attn*", "*.mlp.*"]}


def model(kind, layers, hidden, heads, kv_heads, head, quantization=NVFP4, **rest):
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
        "vocab_size": 131072,
        "hidden_act": "silu",
        "quantization_config": quantization,
    } | rest


def sparse(experts, top_k, width):
    return {"num_experts": experts, "num_experts_per_tok": top_k, "moe_intermediate_size": width}


LINEAR_ATTENTION = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "shared_expert_intermediate_size": 512,
}
AFTER_THREE = 3 * [0] + 57 * [1]
INDEXED = {
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
}
KIMI_GROUPS = {
    "quant_method": "compressed-tensors",
    "ignore": ["re:.*lm_head"],
    "config_groups": {
        "0": {
            "targets": ["Linear"],
            "weights": {"type": "float", "num_bits": 4, "group_size": 32, "strategy": "group"},
        }
    },
}

# For the end of a layer's name: how many there are, and N, K or H, I, E, top-k, activation.
# fmt: off
MODELS = {
    "Qwen3-8B": (
        model("qwen3", 36, 4096, 32, 8, 128, intermediate_size=12288),
        {"q_proj": (36, 4096, 4096), "v_proj": (36, 1024, 4096), "down_proj": (36, 4096, 12288)},
    ),
    "Qwen3-235B": (
        model("qwen3_moe", 94, 4096, 64, 4, 128, **sparse(128, 8, 1536)),
        {"o_proj": (94, 4096, 8192), "experts": (94, 4096, 1536, 128, 8, "swiglu")},
    ),
    "Qwen3-Next": (
        model("qwen3_next", 48, 2048, 16, 2, 256, **sparse(512, 10, 512), **LINEAR_ATTENTION),
        {"q_proj": (12, 8192, 2048), "in_proj_qkvz": (36, 12288, 2048),
         "in_proj_ba": (36, 64, 2048), "shared_expert.up_proj": (48, 512, 2048),
         "experts": (48, 2048, 512, 512, 10, "swiglu")},
    ),
    "Qwen3.5-35B": (
        {"text_config": model("qwen3_5_moe_text", 40, 2048, 16, 2, 256, **sparse(256, 8, 512),
                              **LINEAR_ATTENTION)},
        {"in_proj_qkv": (30, 8192, 2048), "in_proj_a": (30, 32, 2048),
         "language_model.layers.*.mlp.experts": (40, 2048, 512, 256, 8, "swiglu")},
    ),
    "gpt-oss-120b": (
        model("gpt_oss", 36, 2880, 64, 8, 64, {"quant_method": "mxfp4"}, num_local_experts=128,
              num_experts_per_tok=4, intermediate_size=2880, swiglu_limit=7),
        {"experts": (36, 2880, 2880, 128, 4, "gpt_oss"), "q_proj": None},
    ),
    "Nemotron-3-Super": (
        model("nemotron_h", 88, 4096, 32, 2, 128, **sparse(512, 22, 2688), mlp_hidden_act="relu2",
              hybrid_override_pattern=40 * "ME" + 8 * "*", moe_latent_size=1024, n_groups=8,
              moe_shared_expert_intermediate_size=5376, mamba_num_heads=128, mamba_head_dim=64,
              ssm_state_size=128),
        {"experts": (40, 1024, 2688, 512, 22, "relu2"), "in_proj": (40, 18560, 4096),
         "k_proj": (8, 256, 4096), "fc2_latent_proj": (40, 4096, 1024), "gate_proj": None},
    ),
    "Nemotron-3-Nano": (
        model("nemotron_h", 52, 2688, 32, 2, 128, **sparse(128, 6, 1856), mlp_hidden_act="relu2",
              hybrid_override_pattern=23 * "ME" + 6 * "*", n_groups=8, ssm_state_size=128,
              moe_shared_expert_intermediate_size=3712, mamba_num_heads=64, mamba_head_dim=64),
        {"experts": (23, 2688, 1856, 128, 6, "relu2"), "in_proj": (23, 10304, 2688)},
    ),
    "DeepSeek-V3": (
        model("deepseek_v3", 61, 7168, 128, 128, None, **sparse(256, 8, 2048), n_shared_experts=1,
              first_k_dense_replace=3, intermediate_size=18432, q_lora_rank=1536, kv_lora_rank=512,
              qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128),
        {"q_b_proj": (61, 24576, 1536), "kv_a_proj_with_mqa": (61, 576, 7168),
         "kv_b_proj": (61, 32768, 512), "o_proj": (61, 7168, 16384),
         "mlp.up_proj": (3, 18432, 7168), ".experts": (58, 7168, 2048, 256, 8, "swiglu")},
    ),
    "DeepSeek-V3.2": (
        model("deepseek_v32", 61, 7168, 128, 128, None, **sparse(256, 8, 2048), **INDEXED,
              intermediate_size=18432, q_lora_rank=1536, qk_nope_head_dim=128, v_head_dim=128,
              index_n_heads=64),
        {"indexer.wq_b": (61, 8192, 1536), "indexer.wk": (61, 128, 7168),
         "weights_proj": (61, 64, 7168), ".experts": (58, 7168, 2048, 256, 8, "swiglu")},
    ),
    "GLM-5": (
        model("glm_moe_dsa", 78, 6144, 64, 64, None, **sparse(256, 8, 2048), **INDEXED,
              intermediate_size=12288, q_lora_rank=2048, qk_nope_head_dim=192, v_head_dim=256,
              index_n_heads=32, index_topk_freq=4),
        {"indexer.wq_b": (21, 4096, 2048), "o_proj": (78, 6144, 16384),
         ".experts": (75, 6144, 2048, 256, 8, "swiglu")},
    ),
    "MiniMax-M3": (
        {"text_config": model("minimax_m3", 60, 6144, 64, 4, 128, num_local_experts=128,
                              num_experts_per_tok=4, intermediate_size=3072, swiglu_limit=7,
                              dense_intermediate_size=12288, shared_intermediate_size=3072,
                              hidden_act="swigluoai", moe_layer_freq=AFTER_THREE,
                              sparse_attention_config={"sparse_attention_freq": AFTER_THREE})},
        {"index_q_proj": (57, 512, 6144), "mlp.up_proj": (3, 12288, 6144),
         ".experts": (57, 6144, 3072, 128, 4, "gpt_oss")},
    ),
    "DeepSeek-V4-Pro": (
        model("deepseek_v4", 61, 7168, 128, 1, 512, {"quant_method": "fp8"}, expert_dtype="fp4",
              swiglu_limit=10, **sparse(384, 6, 3072)),
        {"experts": (61, 7168, 3072, 384, 6, "swiglu_clamped")},
    ),
    "Kimi-K3": (
        {"text_config": model("kimi_linear", 93, 7168, 96, 96, None, KIMI_GROUPS, hidden_act="situ",
                              first_k_dense_replace=1, routed_expert_hidden_size=3584,
                              **sparse(896, 16, 3072))},
        {"experts": (92, 3584, 3072, 896, 16, "situ"), "lm_head": None},
    ),
    "GLM-4.5-Air": (
        model("glm4_moe", 46, 4096, 96, 8, 128, **sparse(128, 8, 1408), first_k_dense_replace=1,
              intermediate_size=10944),
        {"q_proj": (46, 12288, 4096), "mlp.down_proj": (1, 4096, 10944),
         "experts": (45, 4096, 1408, 128, 8, "swiglu")},
    ),
    "Llama-4-Maverick": (
        model("llama4_text", 48, 5120, 40, 8, 128, num_local_experts=128, num_experts_per_tok=1,
              intermediate_size=8192, intermediate_size_mlp=16384, interleave_moe_layer_step=2),
        {"experts": (24, 5120, 8192, 128, 1, "swiglu"), "feed_forward.up_proj": (24, 16384, 5120)},
    ),
    "Gemma-4-26B": (
        model("gemma4_text", 30, 2816, 16, 8, 256, ONLY_EXPERTS, num_experts=128, top_k_experts=8,
              moe_intermediate_size=704, intermediate_size=2112, global_head_dim=512,
              hidden_activation="gelu_pytorch_tanh"),
        {"experts": (30, 2816, 704, 128, 8, "geglu"), "up_proj": None},
    ),
    "Mixtral-8x7B": (
        model("mixtral", 32, 4096, 32, 8, None, num_local_experts=8, num_experts_per_tok=2,
              intermediate_size=14336),
        {"k_proj": (32, 1024, 4096), "experts": (32, 4096, 14336, 8, 2, "swiglu")},
    ),
}
# fmt: on


def write(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def summary(report, ending):
    found = [layer for layer in report["layers"] if layer["name"].endswith(ending)]
    if not found:
        return None
    (layer,) = found
    moe = ("inputs", "intermediate", "experts", "top_k", "activation")
    keys = ("count", *(moe if layer["op"] == "moe" else ("outputs", "inputs")))
    return tuple(layer[key] for key in keys)


@pytest.mark.parametrize("name", MODELS)
def test_every_gpu_has_a_tensor_core_kernel_for_every_layer(tmp_path, name):
    config, expected = MODELS[name]
    for gpu in (*GPUS, "sm_130"):
        report = anyfp4.plan(write(tmp_path, config), gpu=gpu)
        own = ["sm90_"] if gpu == "sm_90" else []
        own += ["sm89_fp8"] if gpu in ("sm_89", "sm_120", "sm_121") else []
        assert {ending: summary(report, ending) for ending in expected} == expected
        for layer in report["layers"]:
            assert [plan["tokens"] for plan in layer["plans"]] == [1, 4096]
            for plan in layer["plans"]:
                assert plan["kernel"].startswith(
                    ("sm80_per_slot", "sm80_decode", "sm80_prefill", *own)
                )


def test_mixed_precision_keys_name_matrices_or_containers(tmp_path):
    config = MODELS["Qwen3-235B"][0] | {"num_hidden_layers": 3, "quantization_config": None}
    layers = {
        "model.layers.0.mlp.experts": {"quant_algo": "W4A16_NVFP4"},
        "model.layers.1.mlp.experts.0.up_proj": {"quant_algo": "W4A8_MXFP4_FP8"},
        "model.layers.2.mlp.experts": {"quant_algo": "FP8"},
        "lm_head": {"quant_algo": "NVFP4"},
    }
    side = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(side))
    report = anyfp4.plan(write(tmp_path, config), gpu="cpu")
    kinds = [(layer["format"], layer["precision"], layer["count"]) for layer in report["layers"]]
    assert kinds == [("nvfp4", "a16", 1), ("mxfp4", "a8", 1), ("nvfp4", "a4", 1)]


def test_excluding_the_router_does_not_exclude_the_gate_projection(tmp_path):
    quantization = {"quant_algo": "NVFP4", "ignore": ["model.layers.0.mlp.gate", "*.1.*"]}
    config = MODELS["Qwen3-8B"][0] | {"quantization_config": quantization}
    assert summary(anyfp4.plan(write(tmp_path, config)), "gate_proj") == (35, 12288, 4096)


def test_tensor_parallelism_deals_out_whole_blocks(tmp_path):
    report = anyfp4.plan(write(tmp_path, MODELS["gpt-oss-120b"][0]), tp=4)
    assert summary(report, "experts") == (36, 2880, 736, 128, 4, "gpt_oss")
    report = anyfp4.plan(write(tmp_path, MODELS["DeepSeek-V3"][0]), tp=8)
    assert summary(report, "o_proj") == (61, 7168, 2048)
    assert summary(report, "q_a_proj") == (61, 1536, 7168)
    assert summary(report, "q_b_proj") == (61, 3072, 1536)


@pytest.mark.parametrize(
    "name", [path.parent.name for path in sorted(FIXTURES.glob("[!r]*/config.json"))]
)
def test_a_config_alone_gives_the_plan_of_the_tensors(editable, name):
    def rows(report):
        # The original gpt-oss has other names on disk.
        return sorted(
            json.dumps(layer).replace("block.*", "model.layers.*") for layer in report["layers"]
        )

    folder = editable(name).folder
    from_tensors = anyfp4.plan(folder, gpu="sm_120")
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    from_config = anyfp4.plan(folder, gpu="sm_120")
    assert (from_tensors["source"], from_config["source"]) == ("tensors", "config")
    assert rows(from_config) == rows(from_tensors)


def test_the_table_says_that_a8_runs_at_16_bits(tmp_path):
    folder = write(tmp_path, MODELS["gpt-oss-120b"][0])
    printed = cli("plan", folder, "--gpu", "12.0", "--precision", "a8", "--tokens", "64").stdout
    assert "128 experts, top-4, H 2880, I 2880" in printed
    assert "a8 is allowed, but runs at 16 bits" in printed


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "novel"}, "model_type 'novel'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": 4100}, "not whole scale blocks"),
        ({"quantization_config": None}, "declares an FP4 layer"),
    ],
)
def test_configs_that_cannot_be_planned(tmp_path, change, cause):
    with pytest.raises(anyfp4.CheckpointError, match=cause):
        anyfp4.plan(write(tmp_path, MODELS["Qwen3-8B"][0] | change))


def prefill_of_experts(folder, name, gpu, **options):
    report = anyfp4.plan(write(folder, MODELS[name][0]), gpu=gpu, **options)
    (experts,) = (layer for layer in report["layers"] if layer["op"] == "moe")
    decode, prefill = experts["plans"]
    assert decode["kernel"] == decode["kernel_after_tune"] == "sm80_per_slot"
    return prefill


@pytest.mark.parametrize(
    ("name", "gpu", "precision", "native"),
    [
        ("Qwen3-Next", "sm_120", None, "sm120_tiled_nvfp4"),
        ("gpt-oss-120b", "sm_120", "a8", "sm120_tiled_mxfp8"),
        ("Nemotron-3-Nano", "sm_121", None, "sm120_tiled_nvfp4"),
        ("Nemotron-3-Super", "sm_110", None, "sm100_tmem_nvfp4"),
        ("DeepSeek-V3", "sm_100", None, "sm100_nvfp4"),
    ],
)
def test_a_native_kernel_takes_over_after_tune(tmp_path, name, gpu, precision, native):
    plan = prefill_of_experts(tmp_path, name, gpu, precision=precision)
    if plan["image"].startswith("compute"):
        require_image(f"{gpu[:-1]}0f")
    assert plan["kernel"].startswith("sm8") and plan["kernel_after_tune"].startswith(native)
    options = ["--precision", precision] if precision else []
    table = cli("plan", tmp_path, "--gpu", gpu, *options).stdout
    assert f"{plan['kernel']} -> {plan['kernel_after_tune']}" in table and "anyfp4 tune" in table


def test_sm121_gets_what_sm120_does(tmp_path):
    plans = [prefill_of_experts(tmp_path, "Nemotron-3-Nano", gpu) for gpu in ("sm_120", "sm_121")]
    assert len({(plan["image"], plan["kernel_after_tune"]) for plan in plans}) == 1


def test_the_default_plan_of_gpt_oss_suggests_a8(tmp_path):
    plan = prefill_of_experts(tmp_path, "gpt-oss-120b", "sm_120")
    assert plan["kernel_after_tune"].startswith("sm80_prefill")
    assert "`--precision a8`" in plan["notes"][-1] and "sm120_tiled_mxfp8" in plan["notes"][-1]
    for gpu, precision in (("sm_120", "a16"), ("sm_86", None)):
        plan = prefill_of_experts(tmp_path, "gpt-oss-120b", gpu, precision=precision)
        assert "--precision" not in str(plan["notes"])


def test_a_future_gpu_gets_the_portable_kernels(tmp_path):
    plan = prefill_of_experts(tmp_path, "Qwen3-Next", "sm_130")
    assert plan["kernel"] == plan["kernel_after_tune"] and plan["kernel"].startswith("sm80_prefill")
