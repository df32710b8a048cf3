"""`anyfp4.enable_transformers`. All Auto classes and `pipeline` end in the method it wraps."""

import functools
import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from .. import _native
from .._hub import CONFIGS, HUB_OPTIONS, find_folder
from .._native import CheckpointError
from ..pretrained import ADAPTER, base_of, load_as

ANY_EXPERT = "model.layers.0.mlp.experts.0.up_proj"


def _declares_fp4(folder: Path) -> bool:
    try:
        text = (folder / "config.json").read_text("utf-8-sig")
        return json.loads(_native.describe_declaration(text, ANY_EXPERT))["scheme"] is not None
    except (CheckpointError, OSError, ValueError):
        return False


def _holds_fp4(folder: Path) -> bool:
    try:
        return bool(json.loads(_native.list_tensors(folder))["fp4"])
    except CheckpointError:  # If it is ours, then so is saying what is wrong with it.
        return _declares_fp4(folder)


def _is_fp4(model: Any, options: dict[str, Any]) -> bool:
    hub = {key: options[key] for key in (*HUB_OPTIONS, "subfolder") if key in options}
    try:
        folder = find_folder(model, (*CONFIGS, ADAPTER), **hub)
        if (base := base_of(folder)) is not None:
            model, hub = base, {}
            folder = find_folder(model, CONFIGS)
        # Another model's weights are left for transformers to download.
        declared = (folder / CONFIGS[1]).exists() or (
            b'"quantization_config"' in (folder / CONFIGS[0]).read_bytes()
        )
        return (declared or Path(model).exists()) and _holds_fp4(find_folder(model, **hub))
    except (CheckpointError, OSError):  # transformers will say so in its own way.
        return False


def enable() -> None:
    original = PreTrainedModel.from_pretrained.__func__
    if hasattr(original, "loads_fp4"):
        return

    @functools.wraps(original)
    def from_pretrained(
        cls: Any, pretrained_model_name_or_path: Any, *arguments: Any, **options: Any
    ) -> Any:
        model = pretrained_model_name_or_path
        if model is None or options.get("gguf_file") or not _is_fp4(model, options):
            return original(cls, model, *arguments, **options)
        return load_as(cls, model, "cpu", options.pop("precision", None), arguments, options)

    vars(from_pretrained)["loads_fp4"] = True
    PreTrainedModel.from_pretrained = classmethod(from_pretrained)
