"""An FP4 model meets the habits of transformers' users."""

import copy
import gc
import pickle
import shutil
import weakref

import anyfp4
import anyfp4.nn
import architectures
import cases
import pytest
import torch
import transformers
from conftest import FIXTURES, cli_json
from test_pretrained import SPARSE, TOKENS, expect_dequantized_logits, logits_of
from tiny_models import (
    as_bytes,
    dequantize,
    read_config,
    read_tensors,
    write_gpt_oss,
    write_model,
    write_tokenizer,
)
from transformers import AutoModelForCausalLM

WHOLE_MODELS = sorted([*FIXTURES.glob("qwen3*"), *FIXTURES.glob("llama4*")])


def ours_in(model):
    return [own for own in model.modules() if isinstance(own, anyfp4.nn.Linear | anyfp4.nn.MoE)]


def expect_saved_as_read(folder, out, **options):
    model = anyfp4.from_pretrained(folder, "cpu", **options)
    model.save_pretrained(out, max_shard_size="40KB")
    saved, read = (
        {key: as_bytes(own) for key, own in read_tensors(place).items()} for place in (out, folder)
    )
    assert [key for key in saved.keys() | read.keys() if saved.get(key) != read.get(key)] == []
    assert anyfp4.Checkpoint(out).layers == anyfp4.Checkpoint(folder).layers
    assert torch.equal(logits_of(anyfp4.from_pretrained(out, "cpu")), logits_of(model))


@pytest.fixture(scope="module")
def expected():
    return logits_of(anyfp4.from_pretrained(SPARSE, "cpu"))


@pytest.mark.parametrize(
    "options",
    [
        {"device_map": "cpu"},
        {"device_map": {"model": "cpu", "lm_head": "cpu"}},
        {"device_map": "auto", "max_memory": {"cpu": "1GB"}},
        {"trust_remote_code": False, "low_cpu_mem_usage": True, "use_safetensors": True},
        {"torch_dtype": "auto", "quantization_config": None, "subfolder": ""},
        {"config": SPARSE},
    ],
    ids=lambda options: next(iter(options)),
)
def test_transformers_options(options, expected, takeover):
    device = {} if "device_map" in options else {"device": "cpu"}
    for model in (
        anyfp4.from_pretrained(SPARSE, **device, **options),
        transformers.Qwen3MoeForCausalLM.from_pretrained(SPARSE, **options),
    ):
        assert torch.equal(logits_of(model), expected)


def test_options_that_are_the_configs(tmp_path):
    shutil.copytree(SPARSE, tmp_path / "inner")
    options = {"use_cache": False, "attn_implementation": "eager", "output_loading_info": True}
    model, report = anyfp4.from_pretrained(tmp_path, "cpu", subfolder="inner", **options)
    assert (model.config.use_cache, model.config._attn_implementation) == (False, "eager")
    assert not report["missing_keys"] and not report["unexpected_keys"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hidden_act": "gelu"}, "hidden_act can't be overridden"),
        ({"tp_plan": "auto"}, "tp_plan can't be given"),
        ({"device": "cpu", "device_map": "auto"}, "either `device` or `device_map`"),
        ({"device_map": {"model": "disk", "lm_head": "cpu"}}, "on disk"),
        ({"device_map": {"lm_head": "cpu"}}, "no device for model.layers.0"),
    ],
)
def test_options_that_cannot_be_followed(options, cause):
    with pytest.raises(ValueError, match=cause):
        anyfp4.from_pretrained(SPARSE, **options)


def test_an_automatic_map_counts_the_packed_size(tiny, tmp_path):
    folder = tiny.modelopt("qwen3-moe", "NVFP4_DEFAULT_CFG")
    stored = (folder / "model.safetensors").stat().st_size
    options = {"device_map": "auto", "offload_folder": tmp_path}
    # The 16-bit model would need over twice as much.
    assert ours_in(anyfp4.from_pretrained(folder, max_memory={"cpu": 3 * stored // 2}, **options))
    with pytest.raises(ValueError, match="on disk"):
        anyfp4.from_pretrained(folder, max_memory={"cpu": stored // 2}, **options)


def test_other_layers_may_be_offloaded(expected, tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    model = anyfp4.from_pretrained(SPARSE, device_map=places, offload_folder=tmp_path / "offload")
    assert model.lm_head.weight.is_meta and torch.equal(logits_of(model), expected)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits_of(anyfp4.from_pretrained(tmp_path / "saved", "cpu")), expected)


def test_a_model_is_spread_over_a_gpu_and_the_cpu(gpu, tiny, tmp_path):
    folder = tiny.modelopt("qwen3-moe", "NVFP4_DEFAULT_CFG")
    parts = ("embed_tokens", "layers.0", "norm", "rotary_emb")
    places = {f"model.{own}": 0 for own in parts} | {"model.layers.1": "cpu", "lm_head": 0}
    model = expect_dequantized_logits(folder, dequantize(folder, tmp_path), gpu, device_map=places)
    found = [{own.layer.device for own in ours_in(layer)} for layer in model.model.layers]
    assert found == [{"cuda:0"}, {"cpu"}]


@pytest.mark.parametrize("folder", WHOLE_MODELS, ids=lambda path: path.name)
def test_each_dialect_is_saved_as_it_was_read(folder, tmp_path):
    expect_saved_as_read(folder, tmp_path)


# Stale copies aren't saved, and the other cases' FP32 layers are saved in the model's dtype.
@pytest.mark.parametrize(
    "name",
    sorted({*cases.UNUSUAL} - {"stale-copies", "unlisted-16-bit-layer", "16-bit-part-of-qkv"}),
)
def test_unusual_checkpoints_are_saved_as_they_were_read(name, tmp_path):
    expect_saved_as_read(cases.make(cases.UNUSUAL[name], tmp_path / "model"), tmp_path / "out")


@pytest.mark.parametrize(
    ("config", "side"),
    [
        ({"group_size": 32, "exclude_modules": [cases.OUT]}, {"quant_algo": "NVFP4"}),
        ({}, {"quant_algo": None, "exclude_modules": [cases.OUT]}),
    ],
)
def test_of_two_declarations_the_one_that_was_read_is_saved(config, side, editable, tmp_path):
    both = editable(cases.SPARSE).json(lambda own: own["quantization_config"].update(config))
    both.json(lambda own: own.update(quantization=side), "hf_quant_config.json")
    expect_saved_as_read(both.folder, tmp_path / "out")


def test_gpt_oss_is_saved_in_its_own_dialect(tiny, tmp_path, takeover):
    cli_json("quantize", tiny.plain("gpt-oss"), tmp_path / "ours", "--format", "mxfp4")
    official = write_gpt_oss(tmp_path / "official", tiny.plain("gpt-oss"), tmp_path / "ours")
    tensors = read_tensors(official)
    tensors |= {key: own.bfloat16() for key, own in tensors.items() if own.is_floating_point()}
    expect_saved_as_read(write_model(official, tensors, read_config(official)), tmp_path / "out")
    assert read_config(tmp_path / "out")["quantization_config"] == {"quant_method": "mxfp4"}
    # transformers has a quantizer of that name.
    assert len(ours_in(AutoModelForCausalLM.from_pretrained(tmp_path / "out"))) == 2


def test_saving_needs_no_source_and_keeps_changes(editable, tmp_path):
    source = editable("qwen3moe-modelopt-mixed").folder
    model = pickle.loads(pickle.dumps(copy.deepcopy(anyfp4.from_pretrained(source, "cpu"))))
    shutil.rmtree(source)
    model.model.norm.weight.data *= 2
    model.model.layers[0].self_attn.q_proj.weight.data *= 2  # which was FP8
    model.save_pretrained(tmp_path / "out")
    again = anyfp4.from_pretrained(tmp_path / "out", "cpu")
    assert torch.equal(logits_of(again), logits_of(model))
    again.save_pretrained(tmp_path / "out")  # over the files that it came from
    assert torch.equal(logits_of(again), logits_of(anyfp4.from_pretrained(tmp_path / "out", "cpu")))

    state = model.state_dict()
    state[f"{cases.EXPERTS}.up.global_scale"] *= 2
    model.load_state_dict(state)
    with pytest.raises(ValueError, match="other scales or biases"):
        model.save_pretrained(tmp_path / "changed")


def test_reordered_weights_count_as_changed(tmp_path):
    model = anyfp4.from_pretrained(FIXTURES / "qwen3moe-modelopt-mixed", "cpu")
    weight = model.model.layers[0].self_attn.q_proj.weight  # which was FP8
    weight.data = weight.flip(0)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(anyfp4.from_pretrained(tmp_path, "cpu")), logits_of(model))


def test_counts_are_true_and_deleting_frees(tiny):
    plain = AutoModelForCausalLM.from_pretrained(tiny.plain("gpt-oss"))
    model = anyfp4.from_pretrained(tiny.modelopt("gpt-oss", "NVFP4_DEFAULT_CFG"), "cpu")
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == plain.num_parameters(**options)
    assert model.num_parameters(only_trainable=True) == 0
    held = sum(own.nbytes for own in (*model.parameters(), *model.model.rotary_emb.buffers()))
    assert model.get_memory_footprint() == held + sum(m.layer.packed_bytes for m in ours_in(model))
    gc.collect()
    gc.disable()
    try:
        module = weakref.ref(ours_in(model)[0])
        del model
        assert module() is None
    finally:
        gc.enable()


def test_a_layers_weight_can_be_read_but_not_written(tiny, tmp_path):
    folder = tiny.modelopt("llama", "NVFP4_DEFAULT_CFG")
    name, plain = "model.layers.0.self_attn.q_proj", read_tensors(dequantize(folder, tmp_path))
    layer = anyfp4.from_pretrained(folder, "cpu", dtype=torch.float32).get_submodule(name)
    assert torch.equal(layer.weight, plain[f"{name}.weight"])
    assert torch.equal(layer.bias, plain[f"{name}.bias"])
    assert layer.to(torch.float16).weight.dtype == torch.float16
    for change in (
        lambda: layer.weight.mul_(2),
        lambda: layer.weight.__setitem__(0, 1),
        lambda: torch.add(torch.ones(64), 1, out=layer.bias),
    ):
        with pytest.raises(ValueError, match="can't be changed"):
            change()


def test_autocast_is_followed():
    model = anyfp4.from_pretrained(SPARSE, "cpu", dtype=torch.float32)
    layer, x = model.model.layers[0].self_attn.q_proj, torch.randn(2, 128)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x), layer.layer(x.bfloat16()))
        assert model(TOKENS).logits.dtype == torch.bfloat16


def test_a_whole_model_traces_to_one_graph(expected):
    model = anyfp4.from_pretrained(SPARSE, "cpu")
    assert torch.equal(logits_of(torch.compile(model, backend="eager", fullgraph=True)), expected)


def test_auto_classes_and_pipelines(tiny, tmp_path, expected, takeover):
    anyfp4.enable_transformers()  # again
    assert torch.equal(logits_of(AutoModelForCausalLM.from_pretrained(SPARSE)), expected)
    assert ours_in(transformers.AutoModel.from_pretrained(SPARSE))
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(SPARSE)
    assert [key for key, own in classifier.named_parameters() if own.requires_grad] == [
        "score.weight"
    ]

    source = tiny.modelopt("qwen3-moe", "NVFP4_DEFAULT_CFG")
    folder = write_tokenizer(shutil.copytree(source, tmp_path / "model"))
    generate = transformers.pipeline("text-generation", model=str(folder), device="cpu")
    (answer,) = generate("w5\a w6\a", max_new_tokens=3, do_sample=False, return_tensors=True)
    tokens = anyfp4.from_pretrained(folder, "cpu").generate(
        torch.tensor([[5, 6]]), max_new_tokens=3
    )
    assert ours_in(generate.model) and answer["generated_token_ids"] == tokens[0].tolist()


def test_other_checkpoints_stay_transformers(tiny, tmp_path, takeover):
    model = AutoModelForCausalLM.from_pretrained(tiny.plain("qwen3"))
    assert not hasattr(model, "hf_quantizer") and model.lm_head.weight.requires_grad
    with pytest.raises(OSError):
        transformers.Qwen3ForCausalLM.from_pretrained(tmp_path, config=model.config)


@pytest.mark.parametrize("name", cases.DAMAGED)
def test_auto_classes_refuse_what_the_library_refuses(name, tmp_path, takeover):
    folder = cases.make(cases.DAMAGED[name], tmp_path / "model")
    with pytest.raises(anyfp4.CheckpointError, match=cases.DAMAGED[name][2]):
        AutoModelForCausalLM.from_pretrained(folder)


def test_a_class_for_text_alone_refuses_an_image(tmp_path, takeover):
    architectures.build("qwen3_5").save_pretrained(tmp_path / "in")
    cli_json("quantize", tmp_path / "in", tmp_path / "fp4")
    blind = AutoModelForCausalLM.from_pretrained(tmp_path / "fp4")
    assert torch.equal(logits_of(blind), logits_of(anyfp4.from_pretrained(tmp_path / "fp4", "cpu")))
    with pytest.raises(ValueError, match="takes no images"):
        blind(TOKENS, pixel_values=torch.ones(16, 1536))


def test_remote_code_runs_only_when_trusted(editable, expected, monkeypatch, tmp_path):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    classes = {"AutoModelForCausalLM": "own.Model"}
    folder = editable(SPARSE.name).json(lambda own: own.update(auto_map=classes)).folder
    code = "from transformers import Qwen3MoeForCausalLM\nclass Model(Qwen3MoeForCausalLM): pass\n"
    (folder / "own.py").write_text(code)
    assert type(anyfp4.from_pretrained(folder, "cpu")).__name__ == "Qwen3MoeForCausalLM"
    model = anyfp4.from_pretrained(folder, "cpu", trust_remote_code=True)
    assert type(model).__name__ == "Model" and torch.equal(logits_of(model), expected)


def test_fp8_experts_beside_fp4_ones(tiny, tmp_path):
    source, prefix = tiny.modelopt("qwen3-moe", "NVFP4_DEFAULT_CFG"), "model.layers.1.mlp.experts"
    tensors = {key: own for key, own in read_tensors(source).items() if prefix not in key}
    for key, values in read_tensors(tiny.plain("qwen3-moe")).items():
        if prefix in key:
            scale = values.abs().max().float() / 448
            tensors |= {key: (values / scale).to(torch.float8_e4m3fn), f"{key}_scale": scale}
    folder = write_model(tmp_path / "mixed", tensors, read_config(source))
    expect_dequantized_logits(folder, dequantize(folder, tmp_path / "plain"), "cpu")
    expect_saved_as_read(folder, tmp_path / "saved")
