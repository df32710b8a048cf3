"""Runs vLLM on the GPU, in a child process for each engine."""

import multiprocessing
import os
import random
import traceback

from anyfp4 import nn

OPTIONS = {
    "quantization": "anyfp4",
    "dtype": "bfloat16",
    "enable_prefix_caching": False,
    "skip_tokenizer_init": True,
    "reasoning_parser": None,
    "max_model_len": 64,
    "max_num_seqs": 128,
    "max_logprobs": -1,
    # So that several can share a GPU.
    "gpu_memory_utilization": 0.02,
    "kv_cache_memory_bytes": 1 << 26,
    "compilation_config": {"cudagraph_capture_sizes": [1, 16, 128]},
}
ANSWER = 4


def answers(llm, batch, **request):
    """Each prompt with its answer, and every token's log-probability at each place in that."""
    from vllm import SamplingParams

    chance = random.Random(0)
    prompts = [{"prompt_token_ids": chance.choices(range(3, 128), k=12)} for _ in range(batch)]
    asked = SamplingParams(
        max_tokens=ANSWER, temperature=0, logprobs=-1, ignore_eos=True, detokenize=False
    )
    texts, rows = [], []
    for output in llm.generate(prompts, asked, use_tqdm=False, **request):
        (answer,) = output.outputs
        texts.append([*output.prompt_token_ids, *answer.token_ids])
        rows.append([[row[token].logprob for token in sorted(row)] for row in answer.logprobs])
    return texts, rows


def modules_of(llm):
    return llm.apply_model(lambda model: list(model.named_modules()))[0]


def storage_of(llm):
    ours = [own for _, own in modules_of(llm) if isinstance(own, nn.Linear | nn.MoE)]
    return [array for own in ours for array in own.layer.storage]


def _child(pipe, job, folder, options, environment):
    os.environ.update(environment)
    try:
        from anyfp4._vllm import memory
        from vllm import LLM

        memory.SLAB_BYTES = 1 << 15  # So that even these models have a few.
        pipe.send(job(LLM(str(folder), **OPTIONS | options)))
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))
    os._exit(0)


def run(folder, job, environment=None, **options):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_child, args=(theirs, job, folder, options, environment or {}))
    child.start()
    theirs.close()
    try:
        assert ours.poll(600), "vLLM hangs"
        if isinstance(result := ours.recv(), Exception):
            raise result
        return result
    finally:
        child.kill()
