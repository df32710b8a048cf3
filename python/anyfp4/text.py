"""`generate` and `perplexity`. A 16-bit model runs too, to compare with."""

import re
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, TextStreamer

from ._boms import without_boms
from ._hub import find_folder
from ._native import CheckpointError
from ._program import printable
from ._transformers.attention import shared_heads
from ._transformers.configs import declaration_of, read_config
from ._transformers.decoding import graph_options
from ._transformers.mlps import fuse_mlps
from ._transformers.norms import fuse_norms
from .pretrained import load, load_unquantized

# Below it sampling is greedy in all but name, and dividing by it overflows.
LEAST_TEMPERATURE = 1e-5


def is_quantized(folder: Path) -> bool:
    side = folder / "hf_quant_config.json"
    return side.exists() or bool(declaration_of(read_config(folder)[0], folder))


def open_model(folder: Path, device: str | None, precision: str | None) -> Any:
    def require_numbers(_model: Any, _inputs: Any, output: Any) -> None:
        if not output.logits.amax(-1).isfinite().all():
            raise CheckpointError(f"{folder}: the model's output holds a NaN or an infinity")

    if is_quantized(folder):
        model = load(folder, device, precision)
    elif precision in (None, "a16"):
        model = load_unquantized(folder, device)
    else:
        raise ValueError(f"{folder} is not quantized, so it has no precision {precision}")
    model.register_forward_hook(require_numbers)
    return model


def open_tokenizer(folder: Path) -> Any:
    # Without its files, transformers makes one that knows no words.
    if not any(folder.glob("tokenizer*")):
        raise ValueError(f"{folder} has no tokenizer files")
    config, _ = read_config(folder)
    with without_boms(folder) as clean:
        return AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)


class Streamer(TextStreamer):  # type: ignore[misc]
    """Prints the answer, and notes when the prompt and each token came."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text), stream_end)


def generate(arguments: Namespace) -> None:
    # Python keeps such an argument's bytes as these.
    if re.search("[\ud800-\udfff]", arguments.prompt):
        raise ValueError("the prompt is not UTF-8 text")
    folder = find_folder(arguments.model)
    tokenizer = open_tokenizer(folder)
    if tokenizer.chat_template and not arguments.raw:
        messages = [{"role": "user", "content": arguments.prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(arguments.prompt, return_tensors="pt")
    if inputs["input_ids"].numel() == 0:
        raise ValueError("the prompt is empty")

    model = open_model(folder, arguments.device, arguments.precision)
    options: dict[str, Any] = {}
    if arguments.temperature is not None:
        sampled = arguments.temperature >= LEAST_TEMPERATURE
        options = {"do_sample": sampled, "temperature": arguments.temperature if sampled else 1.0}
    if model.device.type == "cuda":
        # cuDNN compiles its attention for each new shape, which takes most of a second.
        torch.backends.cuda.enable_cudnn_sdp(False)
        fuse_norms(model)
        fuse_mlps(model)
        options |= graph_options(model, inputs["input_ids"].numel() + arguments.max_new_tokens)
    streamer = Streamer(tokenizer)
    with shared_heads():
        model.generate(
            **inputs.to(model.device),
            streamer=streamer,
            max_new_tokens=arguments.max_new_tokens,
            **options,
        )
    start, first, *rest = streamer.times
    summary = f"{inputs['input_ids'].numel()} prompt tokens in {first - start:.2f} s"
    if rest:
        summary += f", then {len(rest)} more at {len(rest) / (rest[-1] - first):.1f} tokens/s"
    print(f"\n{summary} on {model.device}", file=sys.stderr)


def perplexity_of(model: Any, tokens: torch.Tensor, window: int) -> float:
    """Windows overlap by one token, so every token but the first is predicted once."""
    total = 0.0
    with torch.inference_mode():
        for first in range(0, len(tokens) - 1, window):
            own = tokens[first : first + window + 1].to(model.device)
            logits = model(own[None, :-1], use_cache=False).logits[0]
            total += torch.nn.functional.cross_entropy(
                logits.float(), own[1:], reduction="sum"
            ).item()
    return float(torch.tensor(total / (len(tokens) - 1), dtype=torch.float64).exp())


def perplexity(arguments: Namespace) -> None:
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{arguments.text} is not UTF-8 text: {error}") from error
    folder = find_folder(arguments.model)
    tokens = open_tokenizer(folder)(text, return_tensors="pt", verbose=False)["input_ids"][0]
    if len(tokens) < 2:
        raise ValueError(f"{arguments.text} has fewer than two tokens")
    for precision in arguments.precision:
        model = open_model(folder, arguments.device, precision)
        value = perplexity_of(model, tokens, arguments.window)
        label = f" at {precision}" if precision else ""
        print(f"perplexity {value:.4f}{label}, over {len(tokens) - 1} tokens on {model.device}")
        del model
