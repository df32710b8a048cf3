"""What `anyfp4 quantize` costs a model, as KL divergence from its own predictions on a text."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import anyfp4
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512
RECIPES = {"max": "--scales=max", "search": "--scales=search", "mxfp4": "--format=mxfp4"}


def divergence(original: Any, quantized: Any, tokens: torch.Tensor) -> float:
    """The mean over all tokens, in nats."""
    total = 0.0
    for window in tokens.split(WINDOW, 1):
        exact, near = (own(window).logits.log_softmax(-1) for own in (original, quantized))
        total += (exact.exp() * (exact - near)).sum().item()
    return total / int(tokens.numel())


def folder_and_tokens(description: str) -> tuple[str, torch.Tensor]:
    """From the command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", help="of a 16-bit model")
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.folder)
    text = arguments.text.read_text("utf-8-sig")
    return arguments.folder, tokenizer(text, return_tensors="pt", verbose=False)["input_ids"]


def main() -> None:
    folder, tokens = folder_and_tokens(__doc__)
    original = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, option in RECIPES.items():
        with tempfile.TemporaryDirectory() as out, torch.no_grad():
            start = time.perf_counter()
            command = [sys.executable, "-m", "anyfp4", "quantize", folder, out, option]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            seconds = time.perf_counter() - start
            quantized = anyfp4.from_pretrained(out, "cpu", dtype=torch.float32)
            loss = divergence(original, quantized, tokens)
        print(f"{name}: KL {loss:.4f} over {tokens.numel()} tokens, quantized in {seconds:.2f} s")


if __name__ == "__main__":
    main()
