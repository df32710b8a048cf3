"""`anyfp4.from_pretrained`: finds a checkpoint, and has transformers load it with our quantizer."""

import codecs
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, GenerationConfig

from ._native import CheckpointError
from ._quantizer import OPENED, AnyFp4Config, Opened, require_shape
from ._tensors import list_tensors, read_tensors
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


@contextmanager
def without_boms(folder: Path) -> Iterator[Path]:
    """A stand-in for the folder, since transformers can't read JSON that starts with one."""
    with tempfile.TemporaryDirectory() as place:
        for file in folder.absolute().iterdir():
            if file.suffix == ".json" and file.is_file():
                Path(place, file.name).write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                Path(place, file.name).symlink_to(file)
        yield Path(place)


def read_configs(folder: Path) -> tuple[Any, Any]:
    """The model's, and the one for generating."""
    with without_boms(folder) as clean:
        try:
            config = AutoConfig.from_pretrained(clean, trust_remote_code=False)
            own = "generation_config.json"
            file = own if (clean / own).exists() else "config.json"
            return config, GenerationConfig.from_pretrained(
                clean, file, _from_model_config=file != own
            )
        except Exception as error:  # Its checks of a config raise all sorts.
            cause = str(error).replace(str(clean), str(folder))
            raise CheckpointError(f"{folder}: transformers has no model for it: {cause}") from error


def load(model: str | PathLike[str], device: object, precision: str | None, **options: Any) -> Any:
    if "device_map" in options:
        raise ValueError("a model goes on one device: give `device` instead of `device_map`")
    where = find_device(device)
    folder = find_folder(model, **{key: options.pop(key) for key in HUB_OPTIONS if key in options})
    checkpoint = Checkpoint(folder)
    config, generation = read_configs(folder)
    if where.type == "cuda" and config.dtype != torch.float16:  # GPU kernels take no FP32.
        options.setdefault("dtype", torch.bfloat16)

    # Each dialect's own quant_method is either unknown to transformers or taken.
    for own in (config, config.get_text_config(decoder=True)):
        own.quantization_config = AnyFp4Config(str(folder), str(where), precision).to_dict()
        if checkpoint.layers.get("lm_head", {}).get("op") == "linear":
            own.tie_word_embeddings = False
    opened = Opened(checkpoint, _tensors_of(folder, checkpoint.contents["files"]))
    token = OPENED.set(opened)
    try:
        options = {"generation_config": generation} | options
        return _build(folder, config, opened.tensors, **options).to(where)
    finally:
        OPENED.reset(token)


def load_unquantized(folder: Path, device: object) -> Any:
    where = find_device(device)
    config, generation = read_configs(folder)
    # Only transformers reads adapters, and the pickles of older models.
    pickled = any(folder.glob("*.bin")) and not any(folder.glob("*.safetensors"))
    adapted = (folder / "adapter_config.json").exists()
    tensors = None if pickled or adapted else _tensors_of(folder, list_tensors(folder))
    return _build(folder, config, tensors, generation_config=generation).to(where)


def _tensors_of(folder: Path, files: dict[str, list[str]]) -> dict[str, torch.Tensor]:
    """No model has a name with control codes, and transformers would print them in its report."""
    return {name: values for name, values in read_tensors(folder, files) if name.isprintable()}


def _build(
    folder: Path, config: Any, tensors: dict[str, torch.Tensor] | None, **options: Any
) -> Any:
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CheckpointError(f"{folder}: transformers has no causal model for {config.model_type}")
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if kind.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        loaded, report = kind.from_pretrained(
            folder if tensors is None else None, config=config, state_dict=tensors, **options
        )
    except KeyError as error:  # It looks up a config's activation and the like by name.
        cause = f"transformers' {config.model_type} doesn't know {error}"
        raise CheckpointError(f"{folder / 'config.json'}: {cause}") from error
    # transformers would go on with random weights.
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(
            f"{folder}: {len(missing)} tensor(s) are missing, such as {missing[0]}"
        )
    for mismatch in sorted(report["mismatched_keys"]):
        require_shape(folder, *mismatch)
    loaded.name_or_path = loaded.config.name_or_path = str(folder)
    return loaded.requires_grad_(False)
