"""Makes vLLM's loader read a folder as the library does.

Opening it refuses whatever the library refuses. Most tensors then pass through untouched.
"""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.model_executor.model_loader.runai_streamer_loader import RunaiModelStreamerLoader

from .._tensors import Named, dequantized, list_tensors, read_tensors
from ..checkpoint import Checkpoint
from .linear import Fp4LinearMethod
from .options import unsupported

LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor")
EXPERT = "{layer}.{expert}.{projection}."
SHARDS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def _stale_names(folder: Path, files: dict[str, list[str]]) -> set[str]:
    stale: set[str] = set()
    for file, names in files.items():
        with safe_open(folder / file, "pt") as opened:
            stale |= set(opened.keys()) - set(names)
    return stale


def _own_tensors(checkpoint: Checkpoint, matrix: dict[str, Any], roles: dict[str, str]) -> Named:
    """An expert's matrix as tensors of its own, which is how most of vLLM's models take it."""
    weight = checkpoint.weight(matrix["name"])
    for part, role in roles.items():
        if (values := getattr(weight, role)) is not None:
            yield part, torch.tensor(values if role in ("codes", "scales") else values[0])


def _fill_expert(layer: Any, matrix: dict[str, Any], tensors: Named) -> None:
    shard = SHARDS.get(matrix["projection"], matrix["projection"])
    for part, values in tensors:
        parameter = getattr(layer, ("w2_" if shard == "w2" else "w13_") + part)
        parameter.weight_loader(parameter, values, matrix["name"], shard, matrix["expert"])


class _Checked:
    """For a loader of vLLM's. It changes nothing for a model that isn't ours."""

    _checkpoint: Checkpoint | None = None

    def _find_folder(self, model_config: Any) -> Path | None:
        raise NotImplementedError

    def load_model(self, vllm_config: Any, model_config: Any, *rest: Any, **options: Any) -> Any:
        self._config = vllm_config.quant_config
        # A draft model shares its target's config.
        if model_config.quantization == "anyfp4" and hasattr(self._config, "learn_from"):
            folder = self._find_folder(model_config)
            if folder is not None and (folder / "config.json").exists():
                self._folder, self._checkpoint = folder, Checkpoint(folder)
                self._config.learn_from(self._checkpoint)
        return super().load_model(vllm_config, model_config, *rest, **options)  # type: ignore[misc]

    def reload_model(self, vllm_config: Any, model_config: Any, *rest: Any, **options: Any) -> None:
        """vLLM 0.36 would stop at our emptied parameters, with no word of the cause."""
        if model_config.quantization == "anyfp4":
            raise unsupported("reloading weights")
        super().reload_model(vllm_config, model_config, *rest, **options)  # type: ignore[misc]

    def get_all_weights(self, model_config: Any, model: Any) -> Named:
        weights = super().get_all_weights(model_config, model)  # type: ignore[misc]
        if self._checkpoint is not None:
            for module in model.modules():
                if isinstance(getattr(module, "quant_method", None), Fp4LinearMethod):
                    module.quant_method.expect_bias(module)
            gpt_oss = model if model_config.hf_config.model_type == "gpt_oss" else None
            weights = self._corrected(self._checkpoint, weights, gpt_oss)
            if model_config.hf_config.model_type == "gpt2":
                # Its model turns each matrix round, as 16-bit checkpoints need.
                turned = {own["tensor"] for own in self._checkpoint.contents["matrices"]}
                weights = ((name, own.T if name in turned else own) for name, own in weights)
        yield from weights

    def _corrected(
        self, checkpoint: Checkpoint, weights: Iterable[tuple[str, torch.Tensor]], gpt_oss: Any
    ) -> Named:
        """vLLM's `gpt_oss` takes two dialects' experts as they are, and we fill in the others'."""

        def is_unusual(own: dict[str, Any]) -> bool:
            if "expert" not in own:
                return not own["linear"] or own["name"] in self._config.expanded
            if gpt_oss is not None:
                return checkpoint.dialect not in ("gpt-oss", "quark")
            return not own["tensor"].startswith(EXPERT.format(**own))

        unusual = [own for own in checkpoint.contents["matrices"] if is_unusual(own)]
        if expanded := self._config.expanded:
            message = "Expanding %d FP4 matrices, such as %s: undeclared, or fused with 16-bit ones"
            logging.getLogger("vllm.anyfp4").warning(message, len(expanded), min(expanded))
        replaced = tuple({own.get("layer", own["name"]) + "." for own in unusual})
        others = {name for names in checkpoint.contents["files"].values() for name in names}

        def is_wanted(name: str) -> bool:
            return name in others or not name.startswith(replaced)

        files = list_tensors(self._folder)
        stale = _stale_names(self._folder, files)
        yield from (own for own in weights if own[0] not in stale and is_wanted(own[0]))
        fresh = {file: sorted(filter(is_wanted, stale & {*own})) for file, own in files.items()}
        yield from read_tensors(self._folder, fresh)
        roles = self._config.expert_tensors
        modules = {} if gpt_oss is None else dict(gpt_oss.named_modules())
        for matrix in unusual:
            if "expert" not in matrix:
                yield from dequantized(checkpoint, matrix)
            elif gpt_oss is None:
                for part, values in _own_tensors(checkpoint, matrix, roles):
                    yield EXPERT.format(**matrix) + part, values
            elif matrix["layer"] in modules:  # or else it is another pipeline stage's
                tensors = _own_tensors(checkpoint, matrix, roles | {"bias": "bias"})
                _fill_expert(modules[matrix["layer"]].routed_experts, matrix, tensors)


class Loader(_Checked, DefaultModelLoader):  # type: ignore[misc]
    def _find_folder(self, model_config: Any) -> Path | None:
        folder, _, safetensors, index = self._prepare_weights(
            model_config.model, None, model_config.revision, True, None
        )
        # Mistral's own format has other names for its config and its index.
        return Path(folder) if safetensors and index == "model.safetensors.index.json" else None

    def load_weights(self, *arguments: Any) -> None:
        """vLLM looks for missing tensors only in 16-bit models, so we ask for that same check."""
        if self._checkpoint and self.enable_weights_track is None:  # type: ignore[has-type]
            self.enable_weights_track = True
        super().load_weights(*arguments)

    def track_weights_loading(self, model: Any, loaded_weights: Any, **options: Any) -> None:
        super().track_weights_loading(
            model, loaded_weights, **({} if self._checkpoint else options)
        )


class Streamer(_Checked, RunaiModelStreamerLoader):  # type: ignore[misc]
    def _find_folder(self, model_config: Any) -> Path | None:
        """That of an object store has no config.json that we could open."""
        source = model_config.model_weights or model_config.model
        return Path(super()._prepare_weights(source, model_config.revision)[0]).parent

    def _prepare_weights(self, *arguments: Any) -> Any:
        """vLLM would stream every file, though the index doesn't name it."""
        if self._checkpoint is None:
            return super()._prepare_weights(*arguments)
        return [str(self._folder / file) for file in list_tensors(self._folder)]


def register() -> None:
    for name in LOAD_FORMATS:
        register_model_loader(name)(Loader)
    register_model_loader("runai_streamer")(Streamer)
