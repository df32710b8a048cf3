"""Writes the fixtures of Quark and AutoRound, and records the weights that each one dequantizes.

Nothing here uses anyfp4.
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers

FIXTURES = Path(__file__).parents[1] / "fixtures"
sys.path.append(str(FIXTURES.parent / "python"))
TOKENS = torch.arange(3, 67).view(2, 32)


def linear_layers(model):
    return {n: own for n, own in model.named_modules() if n.endswith("_proj")}


def with_quark(source, folder, scheme):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    quantizer = ModelQuantizer(LLMTemplate.get("qwen3").get_config(scheme))
    model = quantizer.quantize_model(model, torch.utils.data.DataLoader(TOKENS))
    weights = {n: own.get_quant_weight(own.weight) for n, own in linear_layers(model).items()}
    export_safetensors(quantizer.freeze(model), folder)
    return weights


def with_auto_round(source, folder, scheme):
    from auto_round import AutoRound

    options = {"dataset": list(TOKENS[:, None]), "seqlen": 32, "nsamples": 2, "batch_size": 1}
    rounder = AutoRound(str(source), scheme=scheme, iters=0, device_map="cpu", **options)
    rounder.quantize_and_save(str(folder), format="auto_round")
    saved = next(folder.rglob("config.json")).parent
    for path in list(saved.iterdir()):
        path.rename(folder / path.name)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return {n: own.dequant_weight_online() for n, own in linear_layers(model).items()}


WRITERS = {
    "qwen3-quark-mxfp4": (with_quark, "mxfp4"),
    "qwen3-quark-nvfp4": (with_quark, "nvfp4"),
    "qwen3-autoround-mxfp4": (with_auto_round, "MXFP4"),
    "qwen3-autoround-nvfp4": (with_auto_round, "NVFP4"),
}


def main():
    from tiny_models import write_16_bit, write_tokenizer

    for name in sys.argv[1:] or WRITERS:
        write, scheme = WRITERS[name]
        with TemporaryDirectory() as scratch:
            source, output = Path(scratch, "source"), Path(scratch, "output")
            write_tokenizer(write_16_bit(source, "qwen3", num_hidden_layers=1))
            weights = write(source, output, scheme)
            (FIXTURES / name).mkdir(exist_ok=True)
            for file in ("config.json", "model.safetensors"):
                shutil.copy(output / file, FIXTURES / name)
        arrays = {key: own.detach().float().numpy() for key, own in weights.items()}
        np.savez_compressed(FIXTURES / "expected" / name, **arrays)


if __name__ == "__main__":
    main()
