"""A tiny model of any architecture in transformers, made by shrinking its default config."""

import re

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING as IMAGE_TEXT
from transformers.models.auto import modeling_auto as tables

CAUSAL_TYPES = set(tables.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
IMAGE_TYPES = set(tables.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
TYPES = sorted(CAUSAL_TYPES | IMAGE_TYPES)

CANNOT_BE_BUILT = {
    **dict.fromkeys(("fast_vlm", "gemma3n", "perception_lm"), "its vision tower is timm's"),
    **dict.fromkeys(
        ("musicgen", "musicgen_melody", "vision-encoder-decoder"), "it has no default config"
    ),
    **dict.fromkeys(
        ("gemma4_assistant", "gemma4_unified_assistant"), "it runs only inside another model"
    ),
    "shieldgemma2": "transformers can't load what it saves",
    "pi0": "it gives a robot's actions, not logits",
}

VOCABULARY, WIDTH, LAYERS, MOST_PARAMETERS = 256, 64, 4, 60_000_000
COUNTS_LAYERS = (
    r"(num_(hidden_|decoder_|global_)?|n_|encoder_|decoder_|)layers|n_layer|depth|num_blocks"
)
# The first pattern that matches a key gives its value.
SIZES = {
    COUNTS_LAYERS: LAYERS,
    r".*(vocab_size|vocab|codebook_size|vocab_size_base|vocab_size_per_layer_input)": VOCABULARY,
    r"(n_routed_|num_local_|(moe_)?num_)experts": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"mamba_(n|num)_heads": 4,
    r".*heads|n_head|num_query_groups": 2,
    r"qk_(nope|rope)_head_dim|rotary_dim|.*(d_state|state_size|dt_rank|time_step_rank)": 16,
    r".*head_?(dim|size)|d_kv|(mamba_)?d_head|dim_head|kv_channels|.*lora_rank": 32,
    r".*(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|mlp_dim)|d_ff|dff|dim_ff|d_inner": 96,
    r".*(hidden_size|embed(ding)?_dim|projection_dim)|d_model|n_embd|emb_dim|lru_width": WIDTH,
    r"embedding_size|word_embed_proj_dim|hidden_size_global": WIDTH,
    r"output_dim|(out|latent)_channels": WIDTH,
}

# Defaults that name no size, or that don't shrink by rule.
UNSET = {
    "head_dim": 32,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}
DERIVED = ("per_layer_config", "_name_or_path", "output_attentions", "attention_head_dim")
ROPE = {"rope_type": "default", "rope_theta": 1e4}
QWEN4 = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 64,
    "indexer_compress_ratio": 2,
}
GEMMA_MOE = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA_VISION = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "patch_size": 4,
    "position_embedding_size": 16,
}


def sections(*counts):
    return {"text_config": {"rope_parameters": {"mrope_section": list(counts)}}}


def text(**changes):
    return {"text_config": changes}


def vision(**changes):
    return {"vision_config": changes}


# What shrinking gets wrong or a default config lacks, for all types that match.
CHANGES = {
    "aria": {
        "projector_patch_to_query_dict": {49: 4},
        "max_value_projector_patch_to_query_dict": 4,
    },
    "aya_vision": vision(image_size=56),
    "blip-2|instructblip.*": {"image_token_index": 100, "video_token_index": 100},
    "chameleon": {
        "vocabulary_map": {"<image>": 100}
        | {"IMGIMG" + "".join(chr(65 + int(d)) for d in str(i)) + "Z": 200 + i for i in range(16)},
        "vq_config": {
            "base_channels": 32,
            "channel_multiplier": [1, 1],
            "resolution": 8,
            "num_embeddings": 16,
        },
    },
    "codegen": {"n_head": 4, "rotary_dim": 8},
    "cohere_compass": text(rope_parameters={"full_attention": ROPE | {"mrope_section": [4, 6, 6]}}),
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": ROPE | {"mrope_section": [4, 6, 6]}}
    },
    "cosmos3_edge|glm46v|glm4v|glm_ocr|glmga|qwen2_(5_)?vl|paddleocr_vl": sections(4, 6, 6),
    "dbrx": {"ffn_config": {"hidden_size": 64}, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8}},
    "diffusion_gemma": text(**GEMMA_MOE) | vision(**GEMMA_VISION),
    "ernie4_5_vl_moe": text(
        moe_intermediate_size=[96, 32], rope_parameters={"mrope_section": [6, 6, 4]}
    ),
    "deepseek_ocr2": text(mlp_layer_types=["dense", *3 * ["sparse"]])
    | vision(sam_config={"downsample_channels": [64, 64], "image_size": 128}),
    "deepseek_vl_hybrid": {
        "high_res_vision_config": {"image_size": 128, "mlp_dim": 96, "global_attn_indexes": [1]}
    },
    "emu3": {
        "vocabulary_map": {"<image>": 100, "<|extra_200|>": 101}
        | {f"<|visual token {i:06}|>": 200 + i for i in range(16)},
        "vq_config": {
            "base_channels": 32,
            "channel_multiplier": [1, 1],
            "codebook_size": 16,
            "hidden_size": 32,
        },
    },
    "florence2": vision(depths=[1] * 4, embed_dim=[32] * 4, num_heads=[2] * 4, num_groups=[2] * 4),
    "gemma4_unified": vision(
        patch_size=4, pooling_kernel_size=1, mm_embed_dim=64, output_proj_dims=64
    ),
    "janus": {
        "vq_config": {"base_channels": 32, "channel_multiplier": [1, 1], "num_embeddings": 16}
    },
    "minicpmv4_6": {"image_token_id": 100, "video_token_id": 101, "insert_layer_id": 1}
    | vision(insert_layer_id=1),
    "mllama": text(cross_attention_layers=[1])
    | vision(
        image_size=56,
        intermediate_layers_indices=[1],
        vision_output_dim=128,
        supported_aspect_ratios=[[1, 1], [1, 2], [1, 3], [1, 4], [2, 1], [2, 2], [3, 1], [4, 1]],
    ),
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 32},
    "gemma3": {"mm_tokens_per_image": 4} | vision(image_size=64),
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4": text(enable_moe_block=True, **GEMMA_MOE) | vision(**GEMMA_VISION),
    "gemma4_text": {"enable_moe_block": True} | GEMMA_MOE,
    "glm4v_moe": sections(2, 3, 3),
    "granite4_vision": text(model_type="granite")
    | {
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [0, 1, 2, 3],
        "vision_feature_select_strategy": "full",
        "image_grid_pinpoints": [[224, 448]],
    },
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": [2, 2, 2, 2]},
    "hunyuan_vl": sections(4, 4, 4, 4),
    "idefics3|smolvlm": vision(image_size=128),
    "kosmos-2.*": {"latent_query_num": 2},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"]},
    "llama4": text(moe_layers=[1, 3])
    | vision(
        image_size=56,
        intermediate_size=256,
        vision_output_dim=64,
        projector_input_dim=64,
        projector_output_dim=64,
    ),
    "longcat_flash": {"zero_expert_num": 2},
    "mamba2": {"num_heads": 4},
    "mistral3|lighton_ocr": vision(image_size=112),
    "mimo_v2_flash": {"num_attention_heads": 4},
    "minimax_m3_vl": {"merged_hidden_size": 256}
    | text(
        mlp_layer_types=["dense", *3 * ["sparse"]],
        layer_types=2 * ["full_attention", "minimax_m3_sparse"],
    ),
    "muse_glimmer": {"out_hidden_size": 256},
    "qwen(2_5_omni|3_omni_moe)_thinker": {"vision_start_token_id": 120} | sections(4, 6, 6),
    "qwen4_exp_text": QWEN4,
    "qwen4_exp": text(**QWEN4),
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "step3p7": text(sliding_window=64, swiglu_limits=[0, 0, 0.5, 0]),
    "t5gemma2": {"encoder": {"mm_tokens_per_image": 4} | vision(image_size=128)},
    "vipllava": {"vision_feature_layers": [-2, 1]},
    "xmod": {"default_language": "en_XX"},
    "zamba2?": {"attention_hidden_size": 128},
    "zamba2": {"mamba_headdim": 64, "hybrid_layer_ids": [2, 3]},
}


def shrunk(config, tokens):
    """`tokens` gives each special token a place within the small vocabulary."""
    counts = [v for k, v in config.items() if re.fullmatch(COUNTS_LAYERS, str(k))]
    result = {}
    for key, value in config.items():
        size = next((own for name, own in SIZES.items() if re.fullmatch(name, str(key))), None)
        if key in DERIVED:
            continue
        if (
            key == "head_dim"
            and config.get("kv_lora_rank")
            and value == config.get("qk_rope_head_dim")
        ):
            value = 16
        elif value is None and key in UNSET:
            value = UNSET[key]
        elif isinstance(value, dict):
            value = shrunk(value, tokens)
        elif (
            re.search(r"(token_(id|index)|eos_token_ids|im_\w+_id)$", str(key))
            and value is not None
        ):
            own = value[0] if isinstance(value, list | tuple) else value
            value = own if own < 3 else tokens.setdefault(own, 100 + len(tokens))
        elif type(value) is int and size is not None:
            value = min(value, size)
        elif isinstance(value, list | tuple) and len(value) in counts and len(value) > LAYERS:
            # One layer of each kind.
            kinds = [own for i, own in enumerate(value) if own not in value[:i]]
            value = [kinds[i * len(kinds) // LAYERS] for i in range(LAYERS)]
            value = [min(own, size) if size else own for own in value]
        result[key] = value
    return result


def merged(config, changes):
    if not isinstance(config, dict) or not isinstance(changes, dict):
        return changes
    return config | {key: merged(config.get(key), own) for key, own in changes.items()}


def tiny_config(name):
    kind = CONFIG_MAPPING[name]
    values = shrunk(kind().to_dict(), {})
    for pattern, changes in CHANGES.items():
        values = merged(values, changes) if re.fullmatch(pattern, name) else values
    return kind.from_dict(values)


def build(name, config=None):
    config = config or tiny_config(name)
    kind = (IMAGE_TEXT if name in IMAGE_TYPES else MODEL_FOR_CAUSAL_LM_MAPPING)[type(config)]
    with torch.device("meta"):
        count = kind(config).num_parameters()
    assert count <= MOST_PARAMETERS, f"it still has {count} parameters"
    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    # Large enough that every layer moves the logits, and that no gate is shut.
    for key, values in model.named_parameters():
        if (values.ndim >= 2 or not values.any()) and "A_log" not in key:
            values.normal_(0, 0.06 + 0.06 * torch.rand(()).item())
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
            module.weight[module.padding_idx] = 0  # Some models do that as they load.
    return model
