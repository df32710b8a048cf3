"""`anyfp4.from_pretrained`: finds a checkpoint, and has transformers load it with our quantizer."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

from ._native import CheckpointError
from ._program import admit_native_kernels
from ._quantizer import AnyFp4Config, require_shape
from .checkpoint import Checkpoint

HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")


def find_folder(model: str | PathLike[str], **hub_options: Any) -> Path:
    """A folder stays as it is, and a hub id is downloaded."""
    if Path(model).exists():
        return Path(model)
    try:
        # Subfolders hold the same weights in other formats.
        patterns = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.txt", "*.tiktoken"]
        return Path(
            snapshot_download(
                str(model), allow_patterns=patterns, ignore_patterns="*/*", **hub_options
            )
        )
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"{model} is no folder, and not a hub id that loads: {error}"
        ) from error


def find_device(device: object) -> torch.device:
    name = str(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if name == "cpu":
        return torch.device("cpu")
    if name not in ("cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))):
        raise ValueError(f"there is no device '{name}': use cpu, cuda or cuda:N")
    if not torch.cuda.is_available():
        raise ValueError("device 'cuda' was asked for, but torch has no GPU")
    return (
        torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device(name)
    )


def load(model: str | PathLike[str], device: object, precision: str | None, **options: Any) -> Any:
    if "device_map" in options:
        raise ValueError("a model goes on one device: give `device` instead of `device_map`")
    where = find_device(device)
    folder = find_folder(model, **{key: options.pop(key) for key in HUB_OPTIONS if key in options})
    checkpoint = Checkpoint(folder)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError as error:
        raise CheckpointError(f"{folder}: transformers has no model for it: {error}") from error
    if where.type == "cuda":
        with torch.cuda.device(where):
            admit_native_kernels(folder, str(where), precision)
        if config.dtype != torch.float16:  # GPU kernels take no FP32.
            options.setdefault("dtype", torch.bfloat16)

    # Each dialect's own quant_method is either unknown to transformers or taken.
    for own in (config, config.get_text_config(decoder=True)):
        own.quantization_config = AnyFp4Config(str(folder), str(where), precision).to_dict()
        if checkpoint.layers.get("lm_head", {}).get("op") == "linear":
            own.tie_word_embeddings = False
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    loaded, report = AutoModelForCausalLM.from_pretrained(
        folder, config=config, trust_remote_code=False, **options
    )
    # transformers would go on with random weights.
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(
            f"{folder}: {len(missing)} tensor(s) are missing, such as {missing[0]}"
        )
    for mismatch in sorted(report["mismatched_keys"]):
        require_shape(folder, *mismatch)
    return loaded.requires_grad_(False).to(where)
