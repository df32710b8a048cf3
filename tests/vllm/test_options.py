"""vLLM's options that bear on our layers. Each is followed, or refused by name."""

import shutil
import subprocess
import sys
from functools import partial

import cases
import engine
import pytest
import torch
from checkpoints import gpt_oss, quantized
from vllm.config import quantization
from vllm.model_executor.offloader import uva
from vllm.platforms import current_platform
from vllm.utils import torch_utils

SPARSE = cases.FIXTURES / cases.SPARSE
TENSOR = {"ranks": 2}


def test_dummy_weights_need_only_a_config(tmp_path):
    shutil.copy(SPARSE / "config.json", tmp_path)
    rows, layers = engine.run(tmp_path, load_format="dummy")
    assert torch.tensor(rows).isfinite().all()
    assert list(layers.values()) == 3 * ["a4"]


def _save_sharded(folder, llm):
    llm.collective_rpc("save_sharded_state", args=(str(folder),))
    return engine.log_probabilities(llm)


def _with_a_limit_that_vllm_is_not_shown(folder):
    keys = {"model_type": "bailing_hybrid", "expert_swiglu_limit_list": [0.05]}
    source = cases.make((cases.SPARSE, cases.config(**keys)), folder / "model")
    return source, {"hf_config_path": str(SPARSE)}


@pytest.mark.parametrize(
    "make",
    [
        lambda _: (cases.FIXTURES / "qwen3-compressed-tensors-nvfp4", {}),
        lambda _: (cases.FIXTURES / "qwen3-modelopt-nvfp4-awq", TENSOR),
        lambda _: (cases.FIXTURES / "llama4-modelopt-nvfp4", {}),
        lambda folder: (quantized(folder, "qwen3-moe", "mxfp4"), TENSOR),
        lambda folder: (gpt_oss(folder), {}),
        _with_a_limit_that_vllm_is_not_shown,
    ],
    ids=["reciprocals", "smoothed", "shared-expert", "empty-rank", "gpt-oss", "limit"],
)
def test_a_sharded_state_gives_the_same_bits(tmp_path, make):
    (source, options), saved = make(tmp_path), tmp_path / "saved"
    shutil.copytree(source, saved, ignore=shutil.ignore_patterns("*.safetensors*"))
    before = engine.run(source, job=partial(_save_sharded, saved), **options)
    assert engine.run(saved, load_format="sharded_state", **options) == before


def test_a_sharded_state_with_fp8_layers_is_refused():
    with pytest.raises(RuntimeError, match="sharded state with a layer such as .*qkv_proj"):
        engine.run(cases.FIXTURES / cases.MIXED, load_format="sharded_state")


def _facts(llm):
    return {
        name.split(".")[4]: (own.precision, own._storage.weight_infos()[0].has_input_scale)
        for name, own in engine.our_layers(llm).items()
    }


@pytest.mark.parametrize(
    ("activation", "variable", "expected"),
    [("nvfp4_per_token", "", "a4"), ("mxfp8", "a4", "a8")],
)
def test_the_experts_activations_can_be_overridden(activation, variable, expected):
    asked = {"moe": {"activation": activation}}
    environment = {"ANYFP4_PRECISION": variable}
    facts = engine.run(SPARSE, job=_facts, environment=environment, quantization_config=asked)
    assert facts == {"qkv_proj": ("a4", True), "o_proj": ("a4", True), "experts": (expected, False)}


@pytest.mark.skipif(
    not hasattr(quantization, "user_activation_override"), reason="vLLM 0.32 has neither option"
)
@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"moe": {"activation": None}}, ["a4", "a4", "a16"]),
        ({"targets": {"*.o_proj": {"activation": "fp8_per_token"}}}, ["a4", "a8", "a4"]),
    ],
    ids=["null", "one-layer"],
)
def test_activations_can_be_turned_off_or_set_by_layer(asked, expected):
    assert list(engine.run(SPARSE, quantization_config=asked)[1].values()) == expected


def test_placeholders_are_not_taken_for_input_scales(tmp_path):
    folder = cases.make(cases.UNUSUAL["minimax-experts"], tmp_path / "model")
    assert engine.run(folder, job=_facts) == {"experts": ("a4", False)}


def test_an_overridden_declaration_decides_the_precision():
    declared = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}}
    assert list(engine.run(SPARSE, hf_overrides=declared)[1].values()) == 3 * ["a16"]


def _invariance(llm):
    return [own._storage.info.batch_invariant for own in engine.our_layers(llm).values()]


def test_vllms_switch_makes_our_layers_batch_invariant():
    environment = {"VLLM_BATCH_INVARIANT": "1"}
    assert engine.run(SPARSE, job=_invariance, environment=environment) == 3 * [True]


def _atomic_sums(llm):
    layers = (own._storage.info for own in engine.our_layers(llm).values())
    return {(info.experts > 0, info.atomic_sum) for info in layers}


def test_the_environment_allows_experts_an_atomic_sum():
    environment = {"ANYFP4_ATOMIC_SUM": "1"}
    made = engine.run(SPARSE, job=_atomic_sums, environment=environment)
    assert made == {(True, True), (False, False)}


def _around_a_sleep(llm):
    """vLLM sleeps only on a GPU. This does to the buffers what its second level does there."""
    before = engine.log_probabilities(llm)
    buffers = [own for _, own in llm.apply_model(lambda model: list(model.named_buffers()))[0]]
    held = {own.data_ptr() for own in buffers}
    for layer in engine.our_layers(llm).values():
        assert {own.data_ptr() for own in layer.storage} <= held
    with torch.inference_mode():
        saved = [own.clone() for own in buffers]
        for own in buffers:
            own.data.zero_()
        for own, values in zip(buffers, saved, strict=True):
            own.data.copy_(values)
    return before, engine.log_probabilities(llm)


def test_sleep_finds_all_our_weights_among_the_buffers():
    before, after = engine.run(SPARSE, job=_around_a_sleep)
    assert before == after


VIEWS = []


def _as_if_on_a_gpu():
    """vLLM's offloader passes over parameters that are on the CPU, and has no views for them."""

    class Elsewhere(torch.nn.Parameter):
        device = torch.device("cuda")

    def offload(self, module, prefix=""):
        for own in module.parameters():
            own.kind, own.__class__ = type(own), Elsewhere
        original(self, module, prefix)
        for own in module.parameters():
            own.__class__ = own.kind
        return module

    def view(host):
        VIEWS.append(host)
        return host

    original, uva.UVAOffloader._maybe_offload_to_cpu = (
        uva.UVAOffloader._maybe_offload_to_cpu,
        offload,
    )
    for owner in (uva, current_platform):  # by the version of vLLM
        owner.get_accelerator_view_from_cpu_tensor = lambda host: host
    torch_utils.get_accelerator_view_from_cpu_tensor = view


def _offloaded(llm):
    views = {own.data_ptr() for own in VIEWS}
    return engine.log_probabilities(llm), [
        name.split(".")[4]
        for name, layer in engine.our_layers(llm).items()
        if {own.data_ptr() for own in layer.storage} <= views
    ]


def test_the_layers_that_vllm_chooses_are_offloaded_and_give_the_same_bits():
    options = {"cpu_offload_gb": 1, "cpu_offload_params": {"experts", "o_proj"}}
    result = engine.run(SPARSE, job=_offloaded, before=_as_if_on_a_gpu, **options)
    assert result == (engine.run(SPARSE), ["o_proj", "experts"])


def test_the_experts_limit_cannot_be_overridden(tmp_path):
    with pytest.raises(RuntimeError, match="swiglu_limit can't be overridden"):
        engine.run(gpt_oss(tmp_path), hf_overrides={"swiglu_limit": 3.0})


def _reload(llm):
    llm.collective_rpc("reload_weights")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"offload_group_size": 1}, "doesn't support offloading by prefetch"),
        ({"job": _reload}, "doesn't support reloading weights"),
        (
            {"quantization_config": {"linear": {"activation": "int8_per_channel_static"}}},
            "doesn't support quantization_config.linear.activation int8_per_channel_static",
        ),
        ({"environment": {"ANYFP4_PRECISION": "fp4"}}, "ANYFP4_PRECISION is 'fp4'"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(options, cause):
    with pytest.raises(RuntimeError, match=cause):
        engine.run(SPARSE, **options)


def test_a_library_that_does_not_load_stops_only_those_who_ask_for_it():
    code = f"""
import sys
sys.modules["anyfp4._native"] = None
from vllm import EngineArgs, ModelRegistry
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM as Model
ModelRegistry.register_model(Model.__name__, Model)
for asked in (None, "anyfp4"):
    arguments = EngineArgs("{SPARSE}", quantization=asked, skip_tokenizer_init=True)
    print(arguments.create_model_config().quantization)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.endswith("modelopt_fp4\n")
    assert "--quantization anyfp4 can't load the library: " in result.stderr
