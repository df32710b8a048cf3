"""Tiny checkpoints in vLLM's engine, against `anyfp4.from_pretrained`."""

import json
import shutil
import subprocess
from pathlib import Path

import anyfp4
import anyfp4.nn
import architectures
import cases
import engine
import pytest
import torch
from anyfp4._program import PROGRAM
from checkpoints import edited, expect_from_model, expect_from_pretrained, gpt_oss, quantized
from safetensors.torch import save_file
from tiny_models import read_tensors, write_16_bit
from transformers import GPT2Config, GPT2LMHeadModel
from vllm import EngineArgs

FIXTURES = Path(__file__).parents[1] / "fixtures"
SPARSE = FIXTURES / "qwen3moe-modelopt-nvfp4"
MIXED = FIXTURES / "qwen3moe-modelopt-mixed"
ONE, TENSOR, EXPERT = {}, {"ranks": 2}, {"ranks": 2, "enable_expert_parallel": True}
BF16_CACHE = {"dtype": "bfloat16", "kv_cache_dtype": "bfloat16"}
dense_ranks = pytest.mark.parametrize("ranks", [ONE, TENSOR], ids=["one", "tp"])
sparse_ranks = pytest.mark.parametrize("ranks", [ONE, TENSOR, EXPERT], ids=["one", "tp", "ep"])


def expect_our_log_probabilities(folder, **options):
    rows, layers = engine.run(folder, **options)
    expect_from_pretrained(folder, rows, options.get("dtype"))
    assert layers
    return layers


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("llama4-modelopt-nvfp4", ONE),
        ("qwen3-autoround-mxfp4", ONE),
        ("qwen3-autoround-nvfp4", ONE),
        ("qwen3-compressed-tensors-mxfp4a16", ONE),
        ("qwen3-compressed-tensors-nvfp4", ONE),
        ("qwen3-compressed-tensors-nvfp4", TENSOR),
        ("qwen3-modelopt-nvfp4-awq", ONE),
        ("qwen3-modelopt-nvfp4-awq", TENSOR),
        ("qwen3-modelopt-w4a16-nvfp4", ONE),
        ("qwen3-modelopt-w4a8-mxfp4", ONE),
        ("qwen3-modelopt-w4a8-nvfp4", TENSOR),
        ("qwen3-quark-mxfp4", ONE),
        ("qwen3-quark-nvfp4", ONE),
        ("qwen3moe-modelopt-nvfp4", ONE),
        ("qwen3moe-modelopt-nvfp4", TENSOR),
        ("qwen3moe-modelopt-nvfp4", EXPERT | {"enable_ep_weight_filter": True}),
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
    expect_our_log_probabilities(gpt_oss(tmp_path), **ranks)


@pytest.mark.parametrize(
    ("format", "ranks"), [("nvfp4", TENSOR), ("nvfp4", EXPERT), ("mxfp4", ONE)]
)
def test_gpt_oss_in_dialects_that_vllms_model_lacks(tmp_path, format, ranks):
    folder = quantized(tmp_path, "gpt-oss", format, num_key_value_heads=2)
    expect_our_log_probabilities(folder, **ranks)


def test_a_head_that_vllm_leaves_unnamed(tmp_path):
    architectures.build("exaone_moe").save_pretrained(tmp_path / "plain")
    subprocess.run([PROGRAM, "quantize", tmp_path / "plain", tmp_path / "fp4"], check=True)
    expect_our_log_probabilities(tmp_path / "fp4")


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
    assert not any("shared" in name for name in layers)  # It has joined the routed experts.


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


def test_gpt2s_transposed_layers(tmp_path):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=128, n_embd=64, n_layer=1, n_head=2, initializer_range=0.1)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "plain")
    subprocess.run([PROGRAM, "quantize", tmp_path / "plain", tmp_path / "fp4"], check=True)
    assert len(expect_our_log_probabilities(tmp_path / "fp4")) == 4


def test_a_checkpoint_with_only_the_side_file(tmp_path):
    folder = edited(SPARSE, tmp_path, config=lambda own: own.pop("quantization_config"))
    shutil.copy(SPARSE / "hf_quant_config.json", folder)
    expect_our_log_probabilities(folder)


def test_fp8_layers_and_cache_scales_stay_vllms():
    methods = engine.methods(MIXED)
    assert methods["model.layers.0.self_attn.qkv_proj"].startswith("ModelOpt")
    assert methods["model.layers.0.self_attn.o_proj"] == "UnquantizedLinearMethod"
    # It declares an FP8 cache, which vLLM allocates only on CPUs with AVX-512.
    methods = engine.methods(FIXTURES / "qwen3-modelopt-nvfp4", **BF16_CACHE)
    assert methods["model.layers.0.self_attn.attn"] == "ModelOptKVCacheMethod"


def test_nothing_changes_until_we_are_asked():
    for asked, used in ((None, "modelopt_fp4"), ("anyfp4", "anyfp4")):
        arguments = EngineArgs(str(SPARSE), quantization=asked, skip_tokenizer_init=True)
        assert arguments.create_model_config().quantization == used


@pytest.mark.parametrize("name", cases.DAMAGED)
def test_what_the_library_refuses_is_refused(tmp_path, name):
    with pytest.raises(RuntimeError, match=f"CheckpointError: .*{cases.DAMAGED[name][2]}"):
        engine.run(cases.make(cases.DAMAGED[name], tmp_path / "model"))


@pytest.mark.parametrize("name", cases.UNUSUAL)
def test_what_the_library_reads_is_read_alike(tmp_path, name):
    expect_our_log_probabilities(cases.make(cases.UNUSUAL[name], tmp_path / "model"))


def test_the_streamer_reads_only_what_the_index_names(tmp_path):
    folder = cases.make(cases.UNUSUAL["stale-copies"], tmp_path / "model")
    save_file({"model.layers.0.input_layernorm.weight": torch.zeros(128)}, folder / "z.safetensors")
    expect_from_pretrained(SPARSE, engine.run(folder, load_format="runai_streamer")[0])


def test_the_streamer_refuses_what_the_library_does(tmp_path):
    case = cases.DAMAGED["unknown-limit"]
    with pytest.raises(RuntimeError, match=f"CheckpointError: .*{case[2]}"):
        engine.run(cases.make(case, tmp_path / "model"), load_format="runai_streamer")


@pytest.mark.parametrize(
    "keys",
    [
        {"model_type": "bailing_hybrid", "expert_swiglu_limit_list": [0.05]},
        {"hidden_act": "gelu_pytorch_tanh"},
    ],
)
def test_experts_take_the_librarys_activation(tmp_path, keys):
    """vLLM is shown the plain config, so only the plugin can know of it."""
    folder = cases.make((cases.SPARSE, cases.config(**keys)), tmp_path / "model")
    model = anyfp4.from_pretrained(SPARSE, "cpu", dtype=torch.float32)
    experts = anyfp4.Checkpoint(folder).moe(cases.EXPERTS, device="cpu")
    model.set_submodule(cases.EXPERTS, anyfp4.nn.MoE(experts))
    rows, _ = engine.run(folder, hf_config_path=str(SPARSE))
    expect_from_model(model, rows)
    with pytest.raises(AssertionError):
        expect_from_pretrained(SPARSE, rows)


def test_experts_that_the_config_ignores_are_refused(tmp_path):
    folder = cases.make((cases.SPARSE, cases.ignoring(cases.EXPERTS)), tmp_path / "model")
    with pytest.raises(RuntimeError, match="experts: it is FP4, but the config says that it isn't"):
        engine.run(folder)


def test_a_layer_with_no_input_scale_is_weight_only(tmp_path):
    folder = edited(SPARSE, tmp_path, lambda own: own.pop(f"{cases.OUT}.input_scale"))
    layers = expect_our_log_probabilities(folder)
    assert [name for name in layers if layers[name] == "a16"] == [f"{cases.OUT}.anyfp4"]


def test_a_bias_that_only_vllm_knows_of_is_missed(tmp_path):
    biased = cases.make((cases.DENSE, cases.config(attention_bias=True)), tmp_path / "biased")
    with pytest.raises(RuntimeError, match="proj: its bias is missing"):
        engine.run(FIXTURES / cases.DENSE, hf_config_path=str(biased), **BF16_CACHE)


@pytest.mark.parametrize(
    "modules", [[cases.Q], [f"{cases.EXPERTS}.{expert}.down_proj" for expert in range(4)]]
)
def test_a_bias_that_vllm_has_no_place_for_must_be_zero(tmp_path, modules):
    def biased(value):
        more = {f"{name}.bias": torch.full((128,), value) for name in modules}
        return edited(SPARSE, tmp_path / str(value), lambda own: own.update(more))

    expect_our_log_probabilities(biased(0.0))
    with pytest.raises(RuntimeError, match="has a bias for it, but config.json gives it none"):
        engine.run(biased(1.0))


def test_a_missing_16_bit_tensor_is_noticed(tmp_path):
    with pytest.raises(RuntimeError, match="not initialized.*model.norm.weight"):
        engine.run(edited(SPARSE, tmp_path, lambda own: own.pop("model.norm.weight")))


@pytest.mark.parametrize(
    ("missing", "cause"),
    [
        (None, None),
        ("self_attn.k_proj.weight", "qkv_proj: the checkpoint lacks a weight"),
        ("mlp.experts.1.up_proj.weight_scale_2", "experts: a weight_scale_2 is missing"),
    ],
)
def test_tensors_that_only_vllm_can_read(tmp_path, missing, cause):
    folder = edited(SPARSE, tmp_path, lambda own: own.pop(f"model.layers.0.{missing}", None))
    torch.save(read_tensors(folder), folder / "model.pt")
    (folder / "model.safetensors").unlink()
    if missing is None:
        expect_from_pretrained(SPARSE, engine.run(folder, load_format="pt")[0])
        return
    with pytest.raises(RuntimeError, match=cause):
        engine.run(folder, load_format="pt")


def test_a_16_bit_model_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="not quantized: run `anyfp4 quantize`"):
        engine.run(write_16_bit(tmp_path, "qwen3"))
