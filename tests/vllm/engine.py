"""Runs vLLM in child processes, one for each rank, which fork from one that has imported it."""

import contextlib
import importlib
import multiprocessing
import os
import socket
import traceback

import torch
from anyfp4 import nn
from checkpoints import PROMPT
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe import FusedMoEConfig
from vllm.model_executor.model_loader import base_loader
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

# Ranks that vLLM didn't start would name their shared memory alike in every test, so they use gloo.
CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False


# On a CPU it lacks the two collectives that data parallelism needs.
def _all_gatherv(self, tensors, dim, sizes):
    gathered = [None] * len(sizes)
    torch.distributed.all_gather_object(gathered, tensors, self.cpu_group)
    return [torch.cat(own, dim) for own in zip(*gathered, strict=True)]


def _reduce_scatterv(self, tensor, dim, sizes):
    return self.all_reduce(tensor.clone()).split(sizes, dim)[self.rank_in_group]


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv

# And it drops 16-bit weights once it has packed them, so that they couldn't be saved.
_dispatch = utils.dispatch_cpu_unquantized_gemm
utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: _dispatch(layer, False)

# vLLM's own kernels have no ungated experts on a CPU, so it would refuse them for ours too.
_check_experts = FusedMoEConfig.__post_init__


def _allow_ungated_experts(config):
    with contextlib.suppress(NotImplementedError):
        _check_experts(config)


FusedMoEConfig.__post_init__ = _allow_ungated_experts

# It promises no batch invariance of its attention, and would refuse ours for that.
CPUAttentionBackend.supports_batch_invariance = classmethod(lambda _: True)


def _as_in_the_older_build(name):
    """The newest vLLM borrows 0.32's CPU kernels, to which it has added optional arguments."""
    op = getattr(torch.ops._C, name)
    count = len(op.default._schema.arguments)

    def call(*arguments):
        assert len(arguments) == count or arguments[count] is None  # The first turns them on.
        return op(*arguments[:count])

    setattr(torch.ops._C, name, call)


_as_in_the_older_build("chunk_gated_delta_rule_cpu")
_as_in_the_older_build("mamba_chunk_scan_fwd_cpu")

for module in ("vllm.v1.worker.cpu_worker", "anyfp4._vllm.dialects"):
    importlib.import_module(module)

# Given only a name, vLLM would start another Python to look at the class.
for name in (
    "DeepseekV3ForCausalLM",
    "DeepseekV4ForCausalLM",
    "ExaoneMoeForCausalLM",
    "GPT2LMHeadModel",
    "GptOssForCausalLM",
    "Llama4ForCausalLM",
    "LlamaForCausalLM",
    "NemotronHForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "Qwen3NextForCausalLM",
):
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())

OPTIONS = {
    "quantization": "anyfp4",
    "dtype": "float32",
    "enforce_eager": True,
    "enable_prefix_caching": False,
    "skip_tokenizer_init": True,
    "reasoning_parser": None,
    "max_model_len": 64,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 1 << 24,
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def log_probabilities(llm, **request):
    asked = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, asked, use_tqdm=False, **request)
    rows = [[row[token].logprob for token in sorted(row)] for row in output.prompt_logprobs[1:]]
    return rows, {name: own.precision for name, own in our_layers(llm).items()}


def our_layers(llm):
    return {name: own.layer for name, own in modules_of(llm) if isinstance(own, nn.Linear | nn.MoE)}


def _methods(llm):
    return {name: type(getattr(own, "quant_method", 0)).__name__ for name, own in modules_of(llm)}


def modules_of(llm):
    return llm.apply_model(lambda model: list(model.named_modules()))[0]


def _rank(pipe, job, folder, options, environment):
    os.environ.update(environment)
    options.pop("before", lambda: None)()
    if not options.pop("prepared", True):  # Some of vLLM's own methods can't do that on a CPU.
        base_loader.process_weights_after_loading = lambda *_: None
    try:
        pipe.send(job(LLM(str(folder), **OPTIONS | options)))
    except Exception as error:
        traceback.print_exc()
        pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))
    os._exit(0)


def methods(folder, **options):
    """The class that runs each layer."""
    return run(folder, job=_methods, prepared=False, **options)


def run(folder, ranks=1, environment=None, job=log_probabilities, **options):
    """Every token's log-probability after each of the prompt's, and our layers' precisions."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    if ranks > 1:
        options |= {
            "tensor_parallel_size": ranks // options.get("data_parallel_size", 1),
            "distributed_executor_backend": "external_launcher",
        }
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    children = []
    for rank in range(ranks):
        own = group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} | (environment or {})
        ours, theirs = context.Pipe()
        child = context.Process(target=_rank, args=(theirs, job, folder, options, own))
        child.start()
        theirs.close()
        children.append((child, ours))
    try:
        for _, pipe in reversed(children):
            assert pipe.poll(300), "vLLM hangs"
            if isinstance(result := pipe.recv(), Exception):
                raise result
        return result
    finally:
        for child, _ in children:
            child.kill()
