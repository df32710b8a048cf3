"""PEFT's LoRA on a frozen FP4 model."""

import anyfp4
import pytest
import torch
from anyfp4._hub import find_folder
from conftest import cli_json
from test_pretrained import TOKENS, logits_of
from tiny_models import dequantize
from transformers import AutoModelForCausalLM, AutoTokenizer

peft = pytest.importorskip("peft")


def with_lora(model, targets, **options):
    config = peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, config)


def adapter_of(model):
    return {name: own for name, own in model.named_parameters() if "lora_" in name}


@pytest.fixture
def dense(tiny):
    return tiny.modelopt("llama", "NVFP4_DEFAULT_CFG")


@pytest.mark.parametrize("name", ["llama", "qwen3-moe", "gpt-oss", "nemotron-nano"])
def test_gradients_are_the_dequantized_models(tiny, name, tmp_path):
    folder = tiny.modelopt(name, "NVFP4_DEFAULT_CFG")
    targets = "all-linear" if name == "llama" else r".*\.([qvo]|in)_proj"
    ours = with_lora(anyfp4.from_pretrained(folder, "cpu", dtype=torch.float32), targets)
    plain = AutoModelForCausalLM.from_pretrained(dequantize(folder, tmp_path), dtype=torch.float32)
    theirs = with_lora(plain, targets)
    assert adapter_of(ours).keys() == adapter_of(theirs).keys()
    torch.manual_seed(0)
    for key, values in adapter_of(ours).items():
        adapter_of(theirs)[key].data.copy_(values.data.normal_(0, 0.1))
    ours.gradient_checkpointing_enable()
    for model in (ours, theirs):
        for key, values in model.named_parameters():
            values.requires_grad |= key.endswith(("gate.weight", "router.weight"))
        model.train()(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    trained = {key: own for key, own in theirs.named_parameters() if own.requires_grad}
    assert any("lora_" not in key for key in trained) == (name != "llama")
    for key, values in trained.items():
        # The bound of test_pretrained.py, for a pass forward and one back.
        tolerance = 128 * 8 * 2**-24 * values.grad.square().mean().sqrt()
        assert tolerance > 0
        torch.testing.assert_close(
            ours.get_parameter(key).grad, values.grad, rtol=0, atol=tolerance
        )


def test_an_adapter_saves_and_loads_in_each_way(dense, tmp_path, takeover):
    model = with_lora(anyfp4.from_pretrained(dense, "cpu"), "all-linear", init_lora_weights=False)
    expected = logits_of(model)
    assert not torch.equal(expected, logits_of(anyfp4.from_pretrained(dense, "cpu")))
    model.save_pretrained(tmp_path / "adapter")
    base = anyfp4.from_pretrained(dense, "cpu")
    assert torch.equal(
        logits_of(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")), expected
    )
    # transformers' own way keeps the adapter in the model's dtype.
    first = anyfp4.from_pretrained(tmp_path / "adapter", "cpu")
    first.save_pretrained(tmp_path / "again")
    second = AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    assert torch.equal(logits_of(first), logits_of(second))
    for key, values in adapter_of(second).items():
        original = adapter_of(model)[f"base_model.model.{key}"]
        assert torch.equal(values.bfloat16(), original.bfloat16())


@pytest.mark.parametrize("safely", [False, True])
def test_merging_is_refused_rather_than_lost(dense, safely):
    model = with_lora(anyfp4.from_pretrained(dense, "cpu"), ["q_proj"], init_lora_weights=False)
    with pytest.raises(ValueError, match="FP4 weights can't be changed"):
        model.merge_and_unload(safe_merge=safely)


def test_a_trained_model_learns(tmp_path):
    try:
        source = find_folder("distilbert/distilgpt2")
    except anyfp4.CheckpointError as error:
        pytest.skip(f"the download failed: {error}")
    cli_json("quantize", source, tmp_path)
    text = "The quick brown fox of Tasmania keeps four-bit weights in a jar under the stairs."
    tokens = AutoTokenizer.from_pretrained(tmp_path)(text, return_tensors="pt")["input_ids"]
    torch.manual_seed(0)
    base = peft.prepare_model_for_kbit_training(anyfp4.from_pretrained(tmp_path, "cpu"))
    model = with_lora(base, "all-linear")
    optimizer = torch.optim.Adam(adapter_of(model).values(), 3e-3)
    losses = []
    for _ in range(6):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    # A model that had lost its training would start near log(50257), which is 10.8.
    assert losses[0] < 8 and losses[-1] < 0.7 * losses[0], losses
