"""Quantizes a public model with ModelOpt, to give `anyfp4 check` trained weights."""

import argparse

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

CALIBRATION = "A river carves its valley slowly, and a city grows along the bank over 300 years."

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--preset", default="NVFP4_DEFAULT_CFG")
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    tokens = AutoTokenizer.from_pretrained(arguments.model)(CALIBRATION, return_tensors="pt")
    mtq.quantize(model, getattr(mtq, arguments.preset), lambda calibrated: calibrated(**tokens))
    export_hf_checkpoint(model, export_dir=arguments.out)
