"""`anyfp4.from_pretrained`: finds a checkpoint, and has transformers load it with our quantizer."""

import copy
import json
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from ._hub import HUB_OPTIONS, WHOLE_MODEL, find_folder
from ._native import CheckpointError
from ._tensors import list_tensors, printable_only, read_tensors
from ._transformers import configs
from ._transformers.quantizer import SURGERY
from ._transformers.surgery import Surgery, require_shape
from .checkpoint import Checkpoint

ADAPTER = "adapter_config.json"
REFUSED = {
    "quantization_config": "the checkpoint is quantized already",
    "state_dict": "the weights come from the checkpoint",
    "variant": "a folder holds one FP4 checkpoint",
    "gguf_file": "GGUF files are not supported",
    **dict.fromkeys(
        ("tp_plan", "tp_size", "distributed_config", "device_mesh"),
        "spread the model with device_map, or serve it with vLLM",
    ),
}
# These are the loader's, though a config has attributes of the same names.
NOT_FOR_CONFIG = ("dtype", "torch_dtype", "attn_implementation", "experts_implementation")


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


def base_of(folder: Path) -> str | None:
    """The model that a folder with only an adapter in it is for."""
    if (folder / "config.json").exists() or not (folder / ADAPTER).exists():
        return None
    try:
        return str(json.loads((folder / ADAPTER).read_text("utf-8-sig"))["base_model_name_or_path"])
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{folder / ADAPTER}: it names no base model: {error}") from error


def load(model: str | PathLike[str], device: object, precision: str | None, **options: Any) -> Any:
    if device is not None and options.get("device_map") is not None:
        raise ValueError("give either `device` or `device_map`")
    return load_as(None, model, device, precision, (), options)


def load_as(
    kind: Any,
    model: str | PathLike[str],
    device: object,
    precision: str | None,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    """With no `kind`, the class is the one that the checkpoint calls for."""
    for key in REFUSED.keys() & options.keys():
        if options.pop(key) is not None:
            raise ValueError(f"{key} can't be given for an FP4 checkpoint: {REFUSED[key]}")
    where = find_device(device)
    folder, adapter = _find_model(model, options)
    checkpoint = Checkpoint(folder)
    surgery = Surgery(folder, checkpoint, precision, where, options.get("key_mapping"))
    trusted = bool(options.get("trust_remote_code"))
    config, options = _config_for(kind, folder, options)
    if any(layer["op"] == "moe" for layer in checkpoint.layers.values()):
        configs.require_same_activation(config, folder)
    kind = kind or configs.choose_class(config, folder, surgery.tensors, trusted)
    declaration = configs.declaration_of(config, folder)
    spread = options.get("device_map") is not None
    on_gpu = _may_use_gpu(options["device_map"]) if spread else where.type == "cuda"
    if on_gpu and config.dtype != torch.float16 and not options.get("torch_dtype"):
        options.setdefault("dtype", torch.bfloat16)  # GPU kernels take no FP32.

    config = _for_class(config, kind)
    for own in (config, config.get_text_config(decoder=True)):
        vars(own).pop("quantization_config", None)
        if checkpoint.layers.get("lm_head", {}).get("op") == "linear":
            own.tie_word_embeddings = False
    # Each dialect's own quant_method is either unknown to transformers or taken.
    config.quantization_config = {"quant_method": "anyfp4", "declaration": declaration}
    wants_report = options.pop("output_loading_info", False)
    adapter_name = options.pop("adapter_name", "default")
    token = SURGERY.set(surgery)
    try:
        loaded, report = _build(kind, folder, config, surgery.tensors, arguments, options)
    finally:
        SURGERY.reset(token)
    if not spread:
        loaded.to(where)
    if adapter is None and not Path(model).exists():  # An adapter will name its base by this.
        loaded.name_or_path = loaded.config.name_or_path = str(model)
    if adapter is not None:
        loaded.load_adapter(str(adapter), adapter_name)
    return (loaded, report) if wants_report else loaded


def load_unquantized(folder: Path, device: object) -> Any:
    where = find_device(device)
    config, _ = configs.read_config(folder)
    # Only transformers reads adapters, and the pickles of older models.
    pickled = any(folder.glob("*.bin")) and not any(folder.glob("*.safetensors"))
    tensors = None
    if not pickled and not (folder / ADAPTER).exists():
        tensors = printable_only(read_tensors(folder, list_tensors(folder)))
    kind = configs.choose_class(config, folder, (), trust_remote_code=False)
    return _build(kind, folder, _for_class(config, kind), tensors, (), {})[0].to(where)


def _find_model(model: str | PathLike[str], options: dict[str, Any]) -> tuple[Path, Any]:
    """Its folder and its adapter, if it has one. It takes their options out of `options`."""
    hub = {key: options.pop(key) for key in (*HUB_OPTIONS, "subfolder") if key in options}
    files = (*WHOLE_MODEL, "*.py") if options.get("trust_remote_code") else WHOLE_MODEL
    adapter = (options.pop("adapter_kwargs", None) or {}).get("_adapter_model_path")
    folder = find_folder(model, files, **hub)
    if (folder / ADAPTER).exists():
        adapter = folder
    if (base := base_of(folder)) is not None:
        folder = find_folder(base, files, cache_dir=hub.get("cache_dir"), token=hub.get("token"))
    return folder, adapter


def _config_for(kind: Any, folder: Path, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With the options that are its keys, as transformers does. The others come back."""
    given = options.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given), options
    kept = {key: options.pop(key) for key in NOT_FOR_CONFIG if key in options}
    source = folder if given is None else find_folder(given, ("*.json",))
    config, rest = configs.read_config(source, kind.config_class if kind else AutoConfig, **options)
    return config, rest | kept


def _for_class(config: Any, kind: Any) -> Any:
    """A class for text alone takes that part of a multimodal model's config."""
    return (
        config.get_text_config()
        if kind.config_class is config.sub_configs.get("text_config")
        else config
    )


def _may_use_gpu(device_map: Any) -> bool:
    devices = device_map.values() if isinstance(device_map, dict) else [device_map]
    return torch.cuda.is_available() and any(str(own) not in ("cpu", "disk") for own in devices)


def _refuse_images(model: Any, _arguments: Any, options: dict[str, Any]) -> None:
    if options.get("pixel_values") is not None or options.get("pixel_values_videos") is not None:
        raise ValueError(
            f"{type(model).__name__} takes no images: load the checkpoint with "
            "anyfp4.from_pretrained or AutoModelForImageTextToText"
        )


def _build(
    kind: Any,
    folder: Path,
    config: Any,
    tensors: dict[str, torch.Tensor] | None,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
) -> tuple[Any, dict[str, Any]]:
    options = options | {"output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        loaded, report = kind.from_pretrained(
            folder if tensors is None else None,
            *arguments,
            config=config,
            state_dict=tensors,
            **options,
        )
    except KeyError as error:  # It looks up a config's activation and the like by name.
        cause = f"transformers' {config.model_type} doesn't know {error}"
        raise CheckpointError(f"{folder / 'config.json'}: {cause}") from error
    # transformers would go on with random weights, which is right only for a new task's head.
    has_head = not loaded.can_generate() and loaded.base_model is not loaded
    body = f"{loaded.base_model_prefix}." if has_head else ""
    if missing := sorted(key for key in report["missing_keys"] if key.startswith(body)):
        raise CheckpointError(
            f"{folder}: {len(missing)} tensor(s) are missing, such as {missing[0]}"
        )
    for mismatch in sorted(report["mismatched_keys"]):
        require_shape(folder, *mismatch)
    for name, parameter in loaded.named_parameters():
        parameter.requires_grad_(name in report["missing_keys"])
    if any(map(configs.SEES.search, tensors or ())) and not any(
        configs.SEES.search(name) for name, _ in loaded.named_modules()
    ):
        loaded.register_forward_pre_hook(_refuse_images, with_kwargs=True)
    if options.get("generation_config") is None and loaded.can_generate():
        kind = type(loaded.generation_config)
        loaded.generation_config = configs.read_generation_config(folder, kind)
    loaded.name_or_path = loaded.config.name_or_path = str(folder)
    return loaded, report
