"""A folder's configs as transformers sees them, and the class that they call for."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from .._boms import without_boms
from .._engines import SHAPES_EXPERTS, override_error
from .._native import CheckpointError

SEES = re.compile(r"vis(ion|ual)|image|vqmodel|patch")
MODELOPT_KEYS = ("exclude_modules", "group_size", "has_zero_point", "quantized_layers")


def read_config(folder: Path, kind: Any = AutoConfig, **options: Any) -> tuple[Any, dict[str, Any]]:
    """With the `options` that are its keys. The others come back."""
    if kind is AutoConfig:
        options["trust_remote_code"] = bool(options.get("trust_remote_code"))
    with without_boms(folder) as clean:
        try:
            config, rest = kind.from_pretrained(clean, return_unused_kwargs=True, **options)
        except Exception as error:  # Its checks of a config raise all sorts.
            cause = str(error).replace(str(clean), str(folder))
            raise CheckpointError(f"{folder}: transformers has no model for it: {cause}") from error
    return config, {key: value for key, value in rest.items() if key in options}


def read_generation_config(folder: Path, kind: Any) -> Any:
    own = "generation_config.json"
    file = own if (folder / own).exists() else "config.json"
    with without_boms(folder) as clean:
        try:
            return kind.from_pretrained(clean, file, _from_model_config=file != own)
        except (OSError, TypeError, ValueError) as error:
            raise CheckpointError(f"{folder / file}: {error}") from error


def declaration_of(config: Any, folder: Path) -> dict[str, Any] | None:
    """What a config.json must say, with no other file beside it, for the same quantization."""
    declared = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )
    if hasattr(declared, "to_dict"):  # The config is that of a model which has been loaded.
        declared = declared.to_dict()  # type: ignore[union-attr]
    if (side := folder / "hf_quant_config.json").exists():
        section = json.loads(side.read_text("utf-8-sig")).get("quantization") or {}
        if section.get("quant_algo") is not None:
            # The library then reads nothing of config.json's, where engines look for `ignore`.
            rest = {key: own for key, own in (declared or {}).items() if key not in MODELOPT_KEYS}
            ignore = section.get("exclude_modules") or []
            return {"quant_method": "modelopt", **rest, "ignore": ignore, **section}
    return declared


def require_same_activation(config: Any, folder: Path) -> None:
    """The library reads the experts' activation from the file, and so wouldn't see an override."""
    ours = config.get_text_config()
    with without_boms(folder) as clean:
        stored, _ = ours.get_config_dict(clean)
    stored = stored.get("thinker_config", stored)
    theirs = type(ours).from_dict(stored.get("text_config") or stored).to_dict()
    for key, value in ours.to_dict().items():
        if SHAPES_EXPERTS.search(key) and value != theirs.get(key, value):
            raise override_error(key)


def choose_class(config: Any, folder: Path, names: Iterable[str], trust_remote_code: bool) -> Any:
    """One that uses all of a checkpoint whose tensors have these `names`."""
    remote = getattr(config, "auto_map", {}) if trust_remote_code else {}
    tables = {"AutoModelForCausalLM": MODEL_FOR_CAUSAL_LM_MAPPING}
    seeing = {"AutoModelForImageTextToText": MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING}
    tables = seeing | tables if any(map(SEES.search, names)) else tables | seeing
    for auto, table in tables.items():
        if auto in remote:
            return get_class_from_dynamic_module(remote[auto], folder)
        if type(config) in table:
            return table[type(config)]
    if "AutoModel" in remote:
        return get_class_from_dynamic_module(remote["AutoModel"], folder)
    for name in config.architectures or ():
        kind = getattr(transformers, str(name), None)
        if getattr(kind, "config_class", None) is type(config):
            return kind
    raise CheckpointError(f"{folder}: transformers has no causal model for {config.model_type}")
