"""The adapter for TensorRT-LLM, in a double of that engine, against transformers' modules of the
dequantized model."""

import codecs
import importlib
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import anyfp4
import anyfp4.trtllm
import cases
import pytest
import torch
from anyfp4 import _engines
from cases import COMPRESSED, DENSE, EXPERTS, FIXTURES, OUT, SPARSE, Q
from conftest import cli_json
from tiny_models import dequantize, write_16_bit, write_gpt_oss
from transformers import AutoModelForCausalLM

DOUBLES = Path(__file__).parent / "doubles"


@pytest.fixture
def engine(monkeypatch):
    """A fresh double, and an adapter that hasn't seen one."""
    monkeypatch.syspath_prepend(DOUBLES)
    monkeypatch.setenv("ANYFP4_PRECISION", "a16")
    yield importlib.import_module("tensorrt_llm")
    anyfp4.trtllm.install.cache_clear()
    for name in [own for own in sys.modules if own.startswith(("tensorrt_llm", "anyfp4._trtllm."))]:
        del sys.modules[name]


@pytest.fixture
def start(engine):
    started = []

    def start(folder, **options):
        anyfp4.trtllm.install()
        started.append(engine.LLM(folder, **options))
        return started[-1]

    yield start
    for llm in started:
        llm.shutdown()


def ours_in(llm):
    kinds = anyfp4.nn.Linear | anyfp4.nn.MoE
    modules = llm.worker.model.named_modules()
    return {name.removesuffix(".anyfp4"): own for name, own in modules if isinstance(own, kinds)}


def expect_dequantized_modules(engine, llm, plain):
    reference = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    asked, generator = llm.worker.model_loader.llm_args, torch.Generator().manual_seed(0)
    kinds = engine.Linear | engine.ConfigurableMoE
    modules = {n: own for n, own in llm.worker.model.named_modules() if isinstance(own, kinds)}
    for name, module in modules.items():
        parent, dot, last = name.rpartition(".")
        parts = [reference.get_submodule(parent + dot + p) for p in engine.FUSED.get(last, [last])]
        routed = last == "experts"
        width = module.hidden_size if routed else parts[0].in_features
        x = torch.randn(5, width, generator=generator).to(asked.dtype)
        logits = [torch.randn(5, module.num_experts, generator=generator)] if routed else []
        with torch.no_grad():
            if routed:
                ids, weights = module.routing_method.apply(*logits)
                expected = parts[0](x.float(), ids.long(), weights)
            else:
                expected = torch.cat([part(x.float()) for part in parts], 1)
        found = llm.call(name, *(own.to(asked.device) for own in (x, *logits)))
        # The bound of test_pretrained.py for FP32. In 16 bits an output lies behind four roundings.
        roundings = 64 * 8 if asked.dtype == torch.float32 else 4
        tolerance = roundings * torch.finfo(asked.dtype).eps / 2 * expected.abs().max()
        torch.testing.assert_close(found.cpu().float(), expected, rtol=0, atol=tolerance)


def quantized(folder, name):
    changes = {"tie_word_embeddings": False, "moe_intermediate_size": 96}
    plain = write_16_bit(folder / "16", name, **changes)
    cli_json("quantize", plain, folder / "fp4", "--format", "mxfp4")
    if name == "gpt-oss":
        return write_gpt_oss(folder / "official", plain, folder / "fp4")
    return folder / "fp4"


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("qwen3-modelopt-nvfp4-awq", 4),
        ("qwen3-modelopt-w4a8-mxfp4", 4),
        ("qwen3-modelopt-w4a8-nvfp4", 4),
        (COMPRESSED, 4),
        (SPARSE, 3),
        ("qwen3moe-modelopt-w4a8-mxfp4", 3),
        ("qwen3moe-modelopt-mixed", 1),
    ],
)
def test_each_dialect(engine, start, name, layers, device, tmp_path):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    llm = start(FIXTURES / name, device=device, dtype=dtype)
    assert len(ours_in(llm)) == layers
    assert not any("backend" in key for key, _ in llm.worker.model.named_parameters())
    expect_dequantized_modules(engine, llm, dequantize(FIXTURES / name, tmp_path))


def test_qwen3_next_from_modelopt(engine, start, tiny, device, tmp_path):
    folder = tiny.modelopt("qwen3-next", "NVFP4_DEFAULT_CFG")
    llm = start(folder, device=device, dtype=torch.bfloat16)
    assert len(ours_in(llm)) == 10
    expect_dequantized_modules(engine, llm, dequantize(folder, tmp_path))


@pytest.mark.parametrize("case", ["stacked", "16-bit-part-of-qkv", "fp4-head"])
def test_unusual_checkpoints_in_16_bits(engine, start, case, device, tmp_path):
    fixture, _, usual = cases.UNUSUAL[case]
    folder = cases.make(cases.UNUSUAL[case], tmp_path / "model")
    plain = dequantize(cases.make((fixture, usual), tmp_path / "usual"), tmp_path / "plain")
    expect_dequantized_modules(engine, start(folder, device=device, dtype=torch.bfloat16), plain)


@pytest.mark.parametrize(("name", "ep"), [("llama", 1), ("qwen3-next", 2), ("gpt-oss", 1)])
def test_a_second_process_gets_the_adapter(engine, start, name, ep, tmp_path):
    """Each width is three blocks, so the ranks meet inside one."""
    folder = quantized(tmp_path, name)
    llm = start(folder, tensor_parallel_size=2, moe_expert_parallel_size=ep)
    expect_dequantized_modules(engine, llm, dequantize(folder, tmp_path / "plain"))


def test_a_stage_of_a_pipeline_packs_only_its_layers(start, tmp_path, caplog):
    llm = start(quantized(tmp_path, "qwen3-moe"), pipeline_parallel_size=2)
    assert list(ours_in(llm)) == ["model.layers.0.self_attn.qkv_proj", OUT, EXPERTS]
    assert "Expanding" not in caplog.text


def test_a_model_that_builds_its_text_part_as_a_model(engine, start, tmp_path):
    auto, outer = engine.AutoModelForCausalLM, iter([True])
    stock = auto.from_config
    auto.from_config = lambda config: (auto.from_config if next(outer, False) else stock)(config)
    llm = start(FIXTURES / SPARSE)
    expect_dequantized_modules(engine, llm, dequantize(FIXTURES / SPARSE, tmp_path))


def test_rows_follow_the_engines_order(engine, start):
    """As for Qwen3-Next's `in_proj_qkvz`."""
    x, order = torch.randn(3, 128), torch.randperm(128)
    expected = start(FIXTURES / DENSE).call(OUT, x)[:, order]
    engine.preprocess_weights = lambda own: own | {f"{OUT}.weight": own[f"{OUT}.weight"][order]}
    torch.testing.assert_close(start(FIXTURES / DENSE).call(OUT, x), expected, rtol=0, atol=0)


def test_calls_replay_in_a_graph(start, gpu, monkeypatch):
    monkeypatch.delenv("ANYFP4_PRECISION")
    llm = start(FIXTURES / SPARSE, device=gpu, dtype=torch.bfloat16)
    x, logits = (torch.zeros(64, width, device=gpu).bfloat16() for width in (128, 4))

    def run():
        return llm.call(EXPERTS, llm.call(OUT, x), logits)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = run()
    x.normal_(), logits.normal_()
    graph.replay()
    assert y.any() and torch.equal(y, run())


@pytest.mark.parametrize(("asked", "expected"), [("", "a4"), ("a8", "a8")])
def test_precision_is_declared_or_asked(start, monkeypatch, asked, expected):
    monkeypatch.setenv("ANYFP4_PRECISION", asked)
    ours = ours_in(start(FIXTURES / SPARSE))
    assert {own.layer.precision for own in ours.values()} == {expected}


def test_the_environment_allows_experts_an_atomic_sum(start, monkeypatch):
    monkeypatch.setenv("ANYFP4_ATOMIC_SUM", "1")
    infos = (own.layer._storage.info for own in ours_in(start(FIXTURES / SPARSE)).values())
    assert {(info.experts > 0, info.atomic_sum) for info in infos} == {(True, True), (False, False)}
    monkeypatch.setenv("ANYFP4_ATOMIC_SUM", "yes")
    with pytest.raises(ValueError, match="ANYFP4_ATOMIC_SUM is 'yes': use 0 or 1"):
        start(FIXTURES / SPARSE)


def test_the_users_files_are_read_with_byte_order_marks_and_left_alone(start, editable):
    folder = editable(SPARSE).folder
    side_file = folder / "hf_quant_config.json"
    side_file.write_bytes(codecs.BOM_UTF8 + side_file.read_bytes())
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert len(ours_in(start(folder))) == 3
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_nothing_changes_until_asked(engine):
    with pytest.raises(RuntimeError, match="the engine's own loader ran"):
        engine.LLM(FIXTURES / DENSE)


def test_the_server_command():
    def run(*arguments, path=(DOUBLES,)):
        env = os.environ | {"PYTHONPATH": ":".join(map(str, [*path, *sys.path]))}
        command = [sys.executable, "-m", "anyfp4.trtllm", *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    assert "(anyfp4): MoE(" in run("serve", FIXTURES / SPARSE).stdout
    absent = run("serve", FIXTURES / SPARSE, path=())
    assert (absent.returncode, absent.stderr) == (2, "anyfp4: No module named 'tensorrt_llm'\n")
    assert run("bench").stderr.startswith("usage: python -m anyfp4.trtllm serve")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"checkpoint_format": "HF"}, "checkpoint_format"),
        ({"checkpoint_loader": "theirs"}, "checkpoint_loader"),
        ({"context_parallel_size": 2}, "context_parallel_size=2"),
        ({"enable_attention_dp": True}, "enable_attention_dp=True"),
        ({"enable_locality_domains": True}, "enable_locality_domains"),
        ({"enable_min_latency": True}, "enable_min_latency"),
        ({"force_dynamic_quantization": True}, "force_dynamic_quantization"),
        ({"kv_cache_config": SimpleNamespace(dtype="fp8")}, "kv_cache_config.dtype=fp8"),
        ({"load_format": SimpleNamespace(name="DUMMY")}, "load_format=DUMMY"),
        ({"lora_config": SimpleNamespace()}, "lora_config"),
        ({"model_kwargs": {"quantization_config": {}}}, "overriding quantization_config"),
        ({"model_kwargs": {"swiglu_limit": 3.0}}, "swiglu_limit can't be overridden"),
        ({"moe_cluster_parallel_size": 2}, "moe_cluster_parallel_size=2"),
        ({"moe_config": SimpleNamespace(backend="TRITON")}, "moe_config.backend=TRITON"),
        ({"moe_config": SimpleNamespace(backend="AUTO", load_balancer={})}, "load_balancer"),
        ({"sleep_config": SimpleNamespace()}, "sleep_config"),
        ({"speculative_config": SimpleNamespace()}, "speculative_config"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(start, editable, options, cause):
    scale = {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}
    with pytest.raises(ValueError, match=cause):
        start(editable(SPARSE).tensors(lambda own: own.update(scale)).folder, **options)


def test_what_we_cannot_honour_later_is_refused_too(start):
    worker = start(FIXTURES / SPARSE).worker
    with pytest.raises(ValueError, match="updating weights"):
        worker.model_loader.reload(worker.model, {})
    experts, inputs = worker.model.get_submodule(EXPERTS), (torch.ones(1, 128), torch.ones(1, 4))
    assert torch.equal(experts(*inputs, lora_params={}, input_ids=None), experts(*inputs))
    for name, value in (("do_finalize", False), ("input_ids", torch.zeros(1))):
        with pytest.raises(ValueError, match=f"called with {name}"):
            experts(*inputs, **{name: value})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (cases.DAMAGED["unknown-clamp"][1], "moe_act_clamp may change"),
        (cases.tensors(lambda own: own.update({f"{OUT}.bias": torch.ones(128)})), "has a bias"),
    ],
)
def test_a_bad_checkpoint_is_refused(start, change, cause, tmp_path):
    with pytest.raises(anyfp4.CheckpointError, match=cause):
        start(cases.make((SPARSE, change), tmp_path / "model"))


def test_another_release_is_refused(engine):
    engine.__version__ = "1.2.1"
    with pytest.raises(RuntimeError, match=r"needs TensorRT-LLM 1\.4\.x, not 1\.2\.1"):
        anyfp4.trtllm.install()


@pytest.mark.parametrize("stand_in", [None, lambda self, hidden_states: None])
def test_a_name_that_has_changed_is_refused(engine, start, stand_in):
    engine.ConfigurableMoE.forward_impl = stand_in
    with pytest.raises(RuntimeError, match=r"needs ConfigurableMoE\.forward_impl\(self, x, "):
        start(FIXTURES / SPARSE)


def after_building(engine, change):
    stock = engine.decoder_layer

    def changed(config, index):
        change(layer := stock(config, index))
        return layer

    engine.decoder_layer = changed


def setting(module, **values):
    return lambda layer: vars(layer.get_submodule(module)).update(values)


CLAMPED = SimpleNamespace(
    kind=SimpleNamespace(name="Swiglu"), constants=lambda: SimpleNamespace(limit=7.0)
)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda own: own.mlp.update({"experts": torch.nn.Module()}), "module that anyfp4 doesn't"),
        (setting("mlp.experts", activation=CLAMPED), "makes it Swiglu with a limit"),
        (setting("mlp.experts", intermediate_size=128), r"engine makes it \(4, 128, 128\)"),
        (setting("mlp.experts", dwdp_manager=True), "dwdp_config"),
        (setting("self_attn.o_proj", tp_sharding=(16, 144)), "uneven tensor parallelism"),
        (setting("self_attn.o_proj", in_features=96), "128 inputs, but the engine gives 96"),
        # What only the comparison can find.
        (setting("mlp.experts", slot_end=3), "mlp.experts is .* off the checkpoint's own"),
        (setting("mlp.experts", apply_router_weight_on_input=True), "mlp.experts is .* off"),
        (setting("self_attn.o_proj", apply_linear=lambda x, bias: x), "o_proj is .* off"),
    ],
)
def test_a_model_that_differs_from_what_we_assume_is_an_error(engine, start, change, cause):
    after_building(engine, change)
    with pytest.raises((anyfp4.CheckpointError, RuntimeError, ValueError), match=cause):
        start(FIXTURES / SPARSE)


def test_a_model_that_the_engine_quantizes_anyway_is_refused(engine, start):
    stock = engine.HfCheckpointLoader.load_config

    def load_config(self, checkpoint_dir, **options):
        return stock(self, FIXTURES / SPARSE, **options)

    engine.HfCheckpointLoader.load_config = load_config
    with pytest.raises(ValueError, match="makes NVFP4 itself"):
        start(FIXTURES / SPARSE)


def test_a_mistake_of_ours_is_an_error(start, monkeypatch):
    right = _engines.part_of

    def wrong(weight, rows, columns, with_bias):
        return right(weight, torch.arange(weight.shape[0])[rows].flip(0), columns, with_bias)

    monkeypatch.setattr(_engines, "part_of", wrong)
    with pytest.raises(RuntimeError, match="qkv_proj is .* off the checkpoint's own layer"):
        start(FIXTURES / DENSE)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda own: own.pop(f"{OUT}.weight"), "o_proj: the checkpoint lacks some of its rows"),
        (lambda own: own.update({f"{Q}.weight": own[f"{Q}.weight"].bfloat16()}), "computes with"),
        (lambda own: own[f"{OUT}.weight"].mul_(100), "o_proj: the engine computes with"),
    ],
)
def test_rows_that_the_engine_loses_are_an_error(engine, start, change, cause):
    engine.preprocess_weights = lambda own: (change(own), own)[1]
    with pytest.raises(anyfp4.CheckpointError, match=cause):
        start(FIXTURES / DENSE)
