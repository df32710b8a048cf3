"""SGLang has no FP4 kernel for a CPU, so an answer can only come from ours."""

import codecs
import subprocess

import anyfp4
import architectures
import cases
import pytest
import torch
from anyfp4._hub import find_folder
from anyfp4._program import PROGRAM
from server import serving
from tiny_models import read_config, read_tensors, write_16_bit, write_gpt_oss, write_model

PROMPT = [(37 * i + 11) % 125 + 3 for i in range(24)]


def quantized(folder, name, format="nvfp4", **changes):
    plain = write_16_bit(folder / "plain", name, **changes)
    subprocess.run([PROGRAM, "quantize", plain, folder / format, "--format", format], check=True)
    return folder / format


def expect_our_log_probabilities(folder, *options, ranks=1):
    model = anyfp4.from_pretrained(folder, "cpu", dtype=torch.float32)
    logits = model(torch.tensor([PROMPT[:-1]]), use_cache=False).logits[0]
    asked = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": logits.shape[1]}
    with serving(folder, "--dtype=float32", "--skip-tokenizer-init", *options, ranks=ranks) as post:
        reply = post("generate", input_ids=PROMPT, sampling_params={"max_new_tokens": 1}, **asked)
    rows = [
        sorted(row, key=lambda own: own[1]) for row in reply["meta_info"]["input_top_logprobs"][1:]
    ]
    # The bound of test_pretrained.py, and a few roundings of the log-probability itself.
    tolerance = 64 * 8 * 2**-24 * logits.square().mean().sqrt()
    found = torch.tensor([[own[0] for own in row] for row in rows])
    torch.testing.assert_close(found, logits.log_softmax(-1), rtol=2**-22, atol=tolerance)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3-modelopt-nvfp4-awq",
        "qwen3-compressed-tensors-nvfp4",
        "qwen3-quark-mxfp4",
        "qwen3-autoround-nvfp4",
        "qwen3moe-modelopt-mixed",
    ],
)
def test_each_dialect(name):
    expect_our_log_probabilities(cases.FIXTURES / name)


def test_stacked_experts_and_byte_order_marks(tmp_path):
    folder = cases.make(cases.UNUSUAL["stacked"], tmp_path / "model")
    for file in folder.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    expect_our_log_probabilities(folder)


def test_minimaxs_dialect(tmp_path):
    expect_our_log_probabilities(cases.make(cases.UNUSUAL["minimax-experts"], tmp_path / "model"))


def test_shared_experts_and_a_routed_scale(tmp_path):
    model = architectures.build("glm4_moe")
    model.config.routed_scaling_factor = 2.5
    model.save_pretrained(tmp_path / "plain")
    subprocess.run([PROGRAM, "quantize", tmp_path / "plain", tmp_path / "fp4"], check=True)
    expect_our_log_probabilities(tmp_path / "fp4")


def test_mixtral(tmp_path):
    architectures.build("mixtral").save_pretrained(tmp_path / "plain")
    subprocess.run([PROGRAM, "quantize", tmp_path / "plain", tmp_path / "fp4"], check=True)
    expect_our_log_probabilities(tmp_path / "fp4")


def test_gpt_oss_in_its_own_dialect_on_two_ranks(tmp_path):
    """On a CPU, SGLang's attention has no sinks and no window, so these have no effect."""
    ours = quantized(tmp_path, "gpt-oss", "mxfp4", sliding_window=128)
    folder = write_gpt_oss(tmp_path / "official", tmp_path / "plain", ours)
    tensors = read_tensors(folder)
    for key in tensors:
        if key.endswith("sinks"):
            tensors[key].fill_(-1e4)
    folder = write_model(tmp_path / "model", tensors, read_config(folder) | {"dtype": "float32"})
    expect_our_log_probabilities(folder, "--attention-backend=intel_amx", ranks=2)


@pytest.mark.parametrize(
    ("name", "options"), [("llama", []), ("qwen3-moe", []), ("qwen3-moe", ["--ep-size=2"])]
)
def test_two_ranks(tmp_path, name, options):
    """Each width is three blocks, so the ranks meet inside one."""
    folder = quantized(tmp_path, name, "mxfp4", moe_intermediate_size=96)
    assert read_config(folder)["intermediate_size"] == 96
    expect_our_log_probabilities(folder, *options, ranks=2)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--enable-eplb", "support --enable-eplb"),
        ("--load-format=dummy", "--load-format dummy"),
        ('--json-model-override-args={"swiglu_limit": 3.0}', "swiglu_limit can't be overridden"),
        ('--json-model-override-args={"quantization_config": {}}', "overriding quantization_"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(option, cause):
    with pytest.raises(RuntimeError, match=cause), serving(cases.FIXTURES / cases.SPARSE, option):
        pass


def test_what_the_library_refuses_is_refused(tmp_path):
    case = next(iter(cases.DAMAGED.values()))
    folder = cases.make(case, tmp_path / "model")
    with pytest.raises(RuntimeError, match=case[2]), serving(folder, "--skip-tokenizer-init"):
        pass


def test_a_bias_that_sglang_has_no_place_for_is_refused(tmp_path):
    change = cases.tensors(lambda own: own.update({f"{cases.OUT}.bias": torch.ones(128)}))
    folder = cases.make((cases.SPARSE, change), tmp_path / "model")
    with pytest.raises(RuntimeError, match="has a bias"), serving(folder, "--skip-tokenizer-init"):
        pass


def test_a_trained_model_answers_a_chat_request(tmp_path):
    try:
        source = find_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    except anyfp4.CheckpointError as error:
        pytest.skip(f"the download failed: {error}")
    subprocess.run([PROGRAM, "quantize", source, tmp_path], check=True)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(tmp_path) as post:
        reply = post(
            "v1/chat/completions", model="", messages=messages, temperature=0, max_tokens=16
        )
        update = post("update_weights_from_disk", model_path=str(source))
    assert not update["success"] and "doesn't support updating weights" in update["message"]
    assert "Paris" in reply["choices"][0]["message"]["content"]
