"""Times whole models on a GPU, with random weights: NVFP4 through anyfp4, and BF16 through torch.

Both are transformers' own model inside one CUDA graph: as it is, and then with the small kernels
between the layers fused. "Not ours" is the same graph with each of our layers replaced by a
constant, so it is attention, norms, routers and the head.
"""

import argparse
import gc
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import anyfp4
import torch
from random_models import MODELS, config_of, write_checkpoint
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from torch.nn import functional
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
    StaticCache,
)

NAMES = ("Qwen3-8B", "Qwen3-30B-A3B")
CONTEXT = 128
PREFILL = 4096


def graph_ms(call: Callable[[], object], before: Callable[[], object]) -> float:
    before()
    call()
    before()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    times = []
    for _ in range(9):
        before()
        torch.cuda.synchronize()
        start = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return sorted(times)[len(times) // 2]


@torch.no_grad()  # type: ignore[untyped-decorator]
def step_ms(model: Any, tokens: int) -> float:
    """One token with a cache of CONTEXT, or a prefill of several with none."""
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=model.device)
    if tokens > 1:
        # With the masks given, transformers makes none, and attention is plainly causal.
        masks = {"full_attention": None} if model.config.model_type == "qwen3" else None
        options = {"attention_mask": masks, "use_cache": False, "logits_to_keep": 1}
        return graph_ms(lambda: model(ids, **options), lambda: None)
    cache = StaticCache(model.config, CONTEXT)
    return graph_ms(lambda: model(ids, past_key_values=cache), cache.reset)


def step_ms_without_ours(model: Any, tokens: int) -> float:
    ours: list[Any] = [own for own in model.modules() if hasattr(own, "handle")]
    widths = {own.layer.outputs for own in ours}
    zeros = {n: torch.zeros(tokens, n, dtype=model.dtype, device=model.device) for n in widths}
    for own in ours:
        own.forward = lambda x, *_, n=own.layer.outputs: zeros[n].view(*x.shape[:-1], n)
    ms: float = step_ms(model, tokens)
    for own in ours:
        del own.forward
    return ms


def attend(
    module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object, **options: Any
) -> tuple[torch.Tensor, None]:
    """A prefill is plainly causal and a decoded token sees the whole cache, so it needs no mask."""
    out = functional.scaled_dot_product_attention(
        q, k, v, is_causal=q.shape[2] > 1, scale=options["scaling"], enable_gqa=True
    )
    return out.transpose(1, 2), None


AttentionInterface.register("unmasked", attend)
gate = torch.compile(lambda g, u: functional.silu(g) * u, dynamic=False)


@contextmanager
def fused(model: Any) -> Iterator[None]:
    """One kernel for each norm, rotary embedding, activation and attention, as engines have."""
    with ExitStack() as stack:

        def replace(owner: object, name: str, value: object) -> None:
            stack.enter_context(patch.object(owner, name, value))

        source = sys.modules[type(model).__module__]
        rotate = torch.compile(source.apply_rotary_pos_emb, dynamic=False)
        replace(source, "apply_rotary_pos_emb", rotate)
        replace(model.config, "_attn_implementation_internal", "unmasked")
        for own in model.modules():
            if type(own).__name__.endswith("RMSNorm"):
                options = own.weight.shape, own.weight, own.variance_epsilon
                replace(own, "forward", lambda x, o=options: functional.rms_norm(x, *o))
            elif type(own).__name__.endswith("MLP"):
                replace(
                    own, "forward", lambda x, m=own: m.down_proj(gate(m.gate_proj(x), m.up_proj(x)))
                )
        yield


def each_way(model: Any, batches: list[int]) -> Iterator[tuple[str, int]]:
    yield from (("as it is", tokens) for tokens in batches)
    with fused(model):
        yield from (("fused", tokens) for tokens in batches)


def write_tokenizer(config: Any, folder: Path) -> None:
    words = {str(number): number for number in range(config.vocab_size)}
    tokenizer = Tokenizer(WordLevel(words, "0"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def generate(folder: str) -> None:
    """The command prints its own speed, which includes capturing its graph."""
    command = [sys.executable, "-m", "anyfp4", "generate", folder, " ".join(map(str, range(32)))]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)


def bytes_in_use() -> int:
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return int(total - free)


def time_model(name: str) -> None:
    config = config_of(name)
    batches = [1] if "num_experts" in MODELS[name] else [1, PREFILL]
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(config, Path(folder))
        write_tokenizer(config, Path(folder))
        generate(folder)
        stored = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        before, start = bytes_in_use(), time.perf_counter()
        model = anyfp4.from_pretrained(folder, "cuda", "a8")
    seconds, used = time.perf_counter() - start, bytes_in_use() - before
    print(f"{name}: {stored / 1e9:.2f} GB loads into {used / 1e9:.2f} GB in {seconds:.1f} s")
    times = {
        (way, tokens): (step_ms(model, tokens), step_ms_without_ours(model, tokens))
        for way, tokens in each_way(model, batches)
    }
    del model
    bytes_in_use()

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config).eval()
    for way, tokens in each_way(model, batches):
        ours, rest = times[way, tokens]
        print(f"{tokens} token(s), {way}: {ours:.2f} ms, {rest / ours:.0%} not ours;", end=" ")
        plain = step_ms(model, tokens)
        print(f"BF16 {plain:.2f} ms, so {plain / ours:.2f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=NAMES, choices=NAMES)
    names = parser.parse_args().model
    print(torch.cuda.get_device_name())
    for model_name in names:
        time_model(model_name)
