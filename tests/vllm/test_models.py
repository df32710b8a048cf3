"""Tiny checkpoints in vLLM's engine, against `anyfp4.from_pretrained`."""

import json
import shutil
import subprocess
from pathlib import Path

import anyfp4
import engine
import pytest
import torch
from anyfp4._program import PROGRAM
from tiny_models import read_config, read_tensors, write_16_bit, write_gpt_oss, write_model
from vllm import EngineArgs

FIXTURES = Path(__file__).parents[1] / "fixtures"
SPARSE = FIXTURES / "qwen3moe-modelopt-nvfp4"
MIXED = FIXTURES / "qwen3moe-modelopt-mixed"
ONE, TENSOR, EXPERT = {}, {"ranks": 2}, {"ranks": 2, "enable_expert_parallel": True}
dense_ranks = pytest.mark.parametrize("ranks", [ONE, TENSOR], ids=["one", "tp"])
sparse_ranks = pytest.mark.parametrize("ranks", [ONE, TENSOR, EXPERT], ids=["one", "tp", "ep"])


def expect_our_log_probabilities(folder, **options):
    rows, layers = engine.run(folder, **options)
    model = anyfp4.from_pretrained(folder, "cpu", dtype=torch.float32)
    logits = model(torch.tensor([engine.PROMPT[:-1]]), use_cache=False).logits[0]
    # The bound of test_pretrained.py, and a few roundings of the log-probability itself.
    roundoff = 2**-8 if options.get("dtype") == "bfloat16" else 8 * 2**-24
    tolerance = 64 * roundoff * logits.square().mean().sqrt()
    torch.testing.assert_close(
        torch.tensor(rows), logits.log_softmax(-1), rtol=2**-22, atol=tolerance
    )
    assert layers
    return layers


def quantized(folder, name, format, edit=lambda _: None, **changes):
    plain = edited(write_16_bit(folder / "random", name, **changes), folder / "plain", edit)
    subprocess.run([PROGRAM, "quantize", plain, folder / format, "--format", format], check=True)
    return folder / format


def edited(source, folder, tensors=lambda _: None, config=lambda _: None):
    contents = read_tensors(source), read_config(source)
    tensors(contents[0])
    config(contents[1])
    return write_model(folder, *contents)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("qwen3-compressed-tensors-mxfp4a16", ONE),
        ("qwen3-compressed-tensors-nvfp4", ONE),
        ("qwen3-compressed-tensors-nvfp4", TENSOR),
        ("qwen3-modelopt-nvfp4-awq", ONE),
        ("qwen3-modelopt-nvfp4-awq", TENSOR),
        ("qwen3-modelopt-w4a16-nvfp4", ONE),
        ("qwen3-modelopt-w4a8-mxfp4", ONE),
        ("qwen3-modelopt-w4a8-nvfp4", TENSOR),
        ("qwen3moe-modelopt-nvfp4", ONE),
        ("qwen3moe-modelopt-nvfp4", TENSOR),
        ("qwen3moe-modelopt-nvfp4", EXPERT),
        ("qwen3moe-modelopt-w4a8-mxfp4", ONE),
    ],
)
def test_the_producers_checkpoints(name, ranks):
    layers = expect_our_log_probabilities(FIXTURES / name, **ranks)
    declared = anyfp4.Checkpoint(FIXTURES / name).layers.values()
    assert set(layers.values()) == {own["precision"] for own in declared if own["op"] != "other"}


@pytest.mark.parametrize(("format", "width"), [("nvfp4", 80), ("mxfp4", 96)])
def test_two_ranks_cut_a_scale_block(tmp_path, format, width):
    folder = quantized(tmp_path, "llama", format, intermediate_size=width)
    expect_our_log_probabilities(folder, **TENSOR)


@sparse_ranks
def test_experts_of_three_blocks(tmp_path, ranks):
    folder = quantized(tmp_path, "qwen3-moe", "mxfp4", moe_intermediate_size=96)
    expect_our_log_probabilities(folder, **ranks)


def test_a_rank_with_no_block_of_the_experts(tmp_path):
    expect_our_log_probabilities(quantized(tmp_path, "qwen3-moe", "mxfp4"), **TENSOR)


@sparse_ranks
def test_gpt_oss(tmp_path, ranks):
    ours = quantized(tmp_path, "gpt-oss", "mxfp4", num_key_value_heads=2)
    folder = write_gpt_oss(tmp_path / "official", tmp_path / "plain", ours)
    expect_our_log_probabilities(folder, **ranks)


@dense_ranks
def test_nemotron_with_latent_and_ungated_experts(tmp_path, ranks):
    folder = quantized(tmp_path, "nemotron-super", "nvfp4", moe_intermediate_size=48, n_groups=2)
    expect_our_log_probabilities(folder, **ranks)


def test_deepseek_with_latent_attention(tmp_path):
    """On a CPU, vLLM and transformers differ in its rotary part, even for a 16-bit model."""

    def without_rotary_keys(tensors):
        for i in range(2):
            tensors[f"model.layers.{i}.self_attn.kv_a_proj_with_mqa.weight"][512:] = 0

    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    routing = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    folder = quantized(tmp_path, "deepseek-v3", "nvfp4", without_rotary_keys, **sizes, **routing)
    layers = expect_our_log_probabilities(folder, environment={"ANYFP4_PRECISION": "a4"})
    assert {name for name, precision in layers.items() if precision != "a4"} == {
        f"model.layers.{i}.self_attn.kv_b_proj.anyfp4" for i in range(2)
    }


def test_qwen3_next(tmp_path):
    """On a CPU, vLLM's linear attention takes only BF16."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    expect_our_log_probabilities(
        quantized(tmp_path, "qwen3-next", "nvfp4", **sizes), dtype="bfloat16"
    )


@dense_ranks
def test_a_mixed_checkpoint_that_lists_its_layers_in_the_side_file(tmp_path, ranks):
    """vLLM has no FP8 kernels on a CPU, so those layers become 16-bit ones."""

    def without_fp8(tensors):
        for key in [key for key in tensors if tensors[key].dtype == torch.float8_e4m3fn]:
            if key.endswith(".weight"):
                tensors[key] = (tensors[key].float() * tensors.pop(f"{key}_scale")).bfloat16()
                del tensors[key.replace(".weight", ".input_scale")]

    folder = edited(
        MIXED, tmp_path, without_fp8, lambda own: own["quantization_config"].pop("quantized_layers")
    )
    side = json.loads((MIXED / "hf_quant_config.json").read_text())
    listed = side["quantization"]["quantized_layers"]
    for name in [name for name in listed if listed[name]["quant_algo"] == "FP8"]:
        del listed[name]
    (folder / "hf_quant_config.json").write_text(json.dumps(side))
    assert expect_our_log_probabilities(folder, **ranks) == {
        "model.layers.0.mlp.experts.routed_experts.anyfp4": "a4",
        "lm_head.anyfp4": "a16",
    }


def test_a_checkpoint_with_only_the_side_file(tmp_path):
    folder = edited(SPARSE, tmp_path, config=lambda own: own.pop("quantization_config"))
    shutil.copy(SPARSE / "hf_quant_config.json", folder)
    expect_our_log_probabilities(folder)


def test_fp8_layers_and_cache_scales_stay_vllms():
    methods = engine.methods(MIXED)
    assert methods["model.layers.0.self_attn.qkv_proj"].startswith("ModelOpt")
    assert methods["model.layers.0.self_attn.o_proj"] == "UnquantizedLinearMethod"
    # It declares an FP8 cache, which vLLM allocates only on CPUs with AVX-512.
    methods = engine.methods(FIXTURES / "qwen3-modelopt-nvfp4", kv_cache_dtype="bfloat16")
    assert methods["model.layers.0.self_attn.attn"] == "ModelOptKVCacheMethod"


def test_nothing_changes_until_we_are_asked():
    for asked, used in ((None, "modelopt_fp4"), ("anyfp4", "anyfp4")):
        arguments = EngineArgs(str(SPARSE), quantization=asked, skip_tokenizer_init=True)
        assert arguments.create_model_config().quantization == used


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enable_lora": True}, "doesn't support LoRA"),
        ({"load_format": "dummy"}, "doesn't support --load-format dummy"),
        ({"environment": {"ANYFP4_PRECISION": "fp4"}}, "ANYFP4_PRECISION is 'fp4'"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(options, cause):
    with pytest.raises(RuntimeError, match=cause):
        engine.run(SPARSE, **options)


@pytest.mark.parametrize(
    ("missing", "cause"),
    [
        ("self_attn.k_proj.weight", "qkv_proj: the checkpoint lacks a weight"),
        ("mlp.experts.1.up_proj.weight_scale_2", "experts: a weight_scale_2 is missing"),
    ],
)
def test_a_missing_tensor_is_noticed(tmp_path, missing, cause):
    with pytest.raises(RuntimeError, match=cause):
        engine.run(edited(SPARSE, tmp_path, lambda own: own.pop(f"model.layers.0.{missing}")))


def test_a_16_bit_model_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="not quantized: run `anyfp4 quantize`"):
        engine.run(write_16_bit(tmp_path, "qwen3"))
