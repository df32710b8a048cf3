"""What a CPU can't show: compiled models in CUDA graphs, sleep and offloading."""

from functools import partial

import pytest
import torch
from checkpoints import edited, expect_from_logits, gpt_oss, merge_an_adapter, quantized
from gpu_engine import ANSWER, answers, modules_of, run, storage_of
from tiny_models import dequantize
from transformers import AutoModelForCausalLM

SIZES = {"head_dim": 128}
LARGE = {"hidden_size": 2048, "moe_intermediate_size": 2560, "num_hidden_layers": 6}
BATCHES = (1, 5, 100)  # The last two are padded to the size of a graph.


def checkpoint(folder, name="qwen3-moe"):
    return (
        gpt_oss(folder, **SIZES) if name == "gpt-oss" else quantized(folder, name, "nvfp4", **SIZES)
    )


def expect_answers(plain, texts, rows):
    model = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32).requires_grad_(False)
    logits = model(torch.tensor(texts)[:, :-1], use_cache=False).logits
    expect_from_logits(logits[:, -ANSWER:], rows, "bfloat16")


def _in_each_batch(llm):
    modules = [own for _, own in modules_of(llm)]
    kinds = {type(own).__name__ for own in modules}
    kinds |= {type(getattr(own, "quant_method", None)).__name__ for own in modules}
    return [answers(llm, batch) for batch in BATCHES], kinds


@pytest.mark.parametrize(
    ("name", "used"),
    [
        ("qwen3", "_Taken"),  # activation
        ("qwen3-moe", "GateMethod"),
        ("glm-moe", "_Moved"),  # shared expert
        ("gpt-oss", "GateMethod"),
    ],
)
def test_decoding_matches_the_dequantized_model(tmp_path, name, used):
    folder = checkpoint(tmp_path, name)
    results, kinds = run(folder, _in_each_batch)
    assert used in kinds
    plain = dequantize(folder, tmp_path / "dequantized")
    for result in results:
        expect_answers(plain, *result)


def _with_and_without(adapter, llm):
    from vllm.lora.request import LoRARequest

    request = LoRARequest("ours", 1, str(adapter))
    return [answers(llm, 5, lora_request=own) for own in (request, None)]


def test_lora_matches_the_merged_model(tmp_path):
    folder = checkpoint(tmp_path)
    plain = dequantize(folder, tmp_path / "dequantized")
    merged = edited(plain, tmp_path / "merged", partial(merge_an_adapter, tmp_path, True))
    results = run(folder, partial(_with_and_without, tmp_path), enable_lora=True)
    for model, result in zip((merged, plain), results, strict=True):
        expect_answers(model, *result)


def _around_a_sleep(llm):
    from vllm.device_allocator.cumem import CuMemAllocator

    before, addresses = answers(llm, 5), [own.data_ptr() for own in storage_of(llm)]
    llm.sleep(1)
    blocks = CuMemAllocator.get_instance().pointer_to_data
    freed = [range(start, start + own.handle[1]) for start, own in blocks.items() if own.is_asleep]
    llm.wake_up()
    return before, answers(llm, 5), {any(own in block for block in freed) for own in addresses}


def test_sleep_frees_our_weights_and_waking_gives_the_same_bits(tmp_path):
    before, after, freed = run(checkpoint(tmp_path), _around_a_sleep, enable_sleep_mode=True)
    assert freed == {True}
    assert after == before


def _pool_and_weights(llm):
    from vllm.device_allocator.cumem import CuMemAllocator

    ((pool, _),) = CuMemAllocator.get_instance().allocator_and_pools["weights"]
    held = sum(own["total_size"] for own in pool.snapshot())
    return held, sum(own.nbytes for own in storage_of(llm))


def test_sleep_modes_pool_never_holds_the_checkpoints_weights_too(tmp_path):
    """It keeps all that it ever held. With them, that would be over twice the packed weights."""
    folder = quantized(tmp_path, "qwen3-moe", "nvfp4", **SIZES, **LARGE)
    held, packed = run(folder, _pool_and_weights, enable_sleep_mode=True, enforce_eager=True)
    assert packed < held < 2 * packed


def _in_torchs_memory(llm):
    blocks = torch.cuda.memory_snapshot()
    held = [range(own["address"], own["address"] + own["total_size"]) for own in blocks]
    inside = {any(own.data_ptr() in block for block in held) for own in storage_of(llm)}
    return answers(llm, 5), inside


def test_offloading_gives_the_same_bits(tmp_path):
    # Not compiled, since two compilations may tune their norms differently.
    serve = partial(run, checkpoint(tmp_path), _in_torchs_memory, enforce_eager=True)
    resident, offloaded = serve(), serve(cpu_offload_gb=1)
    assert (resident[1], offloaded[1]) == ({True}, {False})
    assert offloaded[0] == resident[0]


def test_with_batch_invariance_a_prompt_has_the_same_bits_in_any_batch(tmp_path):
    results, _ = run(checkpoint(tmp_path), _in_each_batch, {"VLLM_BATCH_INVARIANT": "1"})
    alone, *others = (rows[0] for _, rows in results)
    assert others == [alone, alone]
