"""vLLM's own config for each dialect, but with our methods for its FP4 layers.

Each inherits the ignore lists, FP8 layers, KV-cache scales and name that vLLM's models look for.
vLLM knows which entry of a config is a layer's, since it renames and fuses layers. What an entry
means is for the library to say.
"""

import json
from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import modelopt, mxfp4
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.quantization.quark import quark
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from .. import _native
from .._engines import asked_precision, biased_layers, most_bits
from .._native import CheckpointError
from ..checkpoint import Checkpoint
from . import loader, parents
from .linear import Fp4LinearMethod
from .loading import Scheme
from .moe import Fp4MoeMethod
from .options import loads_sharded_state, overridden_keys, unsupported
from .packing import save_as_loaded

UNLISTED: dict[str, Any] = {"": {}}
DEEPSEEK_V4 = "deepseek_v4_fp8"
UNQUANTIZED = ("BF16", "F16", "F32")

# Each process that loads a model imports this file, with its config, before it picks a loader.
loader.register()
parents.watch()


def _declaration(section: dict[str, Any], module: str = "", **keys: Any) -> dict[str, Any]:
    config = json.dumps({"quantization_config": section, **keys}, default=str)
    declaration: dict[str, Any] = json.loads(_native.describe_declaration(config, module))
    return declaration


def declared(section: dict[str, Any], module: str = "", **keys: Any) -> Scheme | None:
    scheme = _declaration(section, module, **keys)["scheme"]
    return Scheme(**scheme) if scheme else None


class Fp4Layers:
    packed_modules_mapping: dict[str, list[str]]
    section: dict[str, Any]  # the checkpoint's quantization_config
    _layers: dict[str, dict[str, Any]] | None = None  # its own, where it is a folder
    expert_tensors: dict[str, str] = {}  # noqa: RUF012
    expanded: frozenset[str] = frozenset()  # FP4 matrices that the loader must bring as floats

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        name = self._stored_names(layer, prefix)[0]
        # The section has the checkpoint's names, which vLLM may have changed.
        for own in (prefix, name):
            name = name.replace(own, (self._layers or {}).get(own, {}).get("name", own), 1)
        return declared(self.section, name)

    def learn_from(self, checkpoint: Checkpoint) -> None:
        """Ignore lists are often incomplete, and tensors aren't."""
        self._layers, self.expanded = dict(checkpoint.layers), frozenset()
        for name in biased_layers(checkpoint):
            self._layers[name] = self._layers[name] | {"biased": True}
        for matrix in checkpoint.contents["matrices"]:
            if not matrix.get("linear", True):
                self._layers[matrix["name"]] = {"format": "F32"}

    def apply_vllm_mapper(self, mapper: Any) -> None:
        super().apply_vllm_mapper(mapper)  # type: ignore[misc]
        if self._layers:
            self._layers = mapper.apply_dict(self._layers)

    def _stored_names(self, layer: Any, prefix: str) -> list[str]:
        if isinstance(layer, RoutedExperts):
            return [f"{prefix}.0.{layer.ckpt_down_proj_name}"]
        parent, dot, last = prefix.rpartition(".")
        return [parent + dot + own for own in self.packed_modules_mapping.get(last, [last])]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, ParallelLMHead):
            prefix = prefix or "lm_head"  # Some of vLLM's models leave it unnamed.
        known = self._layers or {}
        names = [prefix] if prefix in known else self._stored_names(layer, prefix)
        described = [known.get(name, {}) for name in names]
        fp4 = {own["name"] for own in described if "block" in own}
        floats = sum(own.get("format") in UNQUANTIZED for own in described)
        has_weights = isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts)
        scheme = self.scheme_of(layer, prefix) if has_weights and floats < len(names) else None
        if len(fp4) + floats == len(names) and (floats or not scheme):
            if fp4 and isinstance(layer, RoutedExperts):
                raise CheckpointError(f"{prefix}: it is FP4, but the config says that it isn't")
            self.expanded |= fp4
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if scheme:
            overridden = "quantization_config" in overridden_keys()
            if all("block" in own for own in described) and not overridden:
                # The library has seen the side file too, which vLLM's config may contradict.
                bits = most_bits(own["precision"] for own in described)
                scheme = replace(
                    scheme,
                    block=described[0]["block"],
                    precision=bits,
                    precision_without_input_scale=bits,
                )
            if not isinstance(layer, RoutedExperts):
                return Fp4LinearMethod(
                    scheme, layer, prefix, any("biased" in own for own in described)
                )
            self.expert_tensors = self.expert_tensors | scheme.tensors
            return Fp4MoeMethod(scheme, layer, prefix, described[0])
        method = super().get_quant_method(layer, prefix)  # type: ignore[misc]
        if isinstance(method, BaseKVCacheMethod):
            save_as_loaded(method)
        elif method and "Unquantized" not in type(method).__name__ and loads_sharded_state():
            # vLLM saves its own quantized layers after it has rearranged them.
            raise unsupported(f"a sharded state with a layer such as {prefix}, which isn't FP4")
        return method

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        from vllm.platforms import current_platform

        return [torch.bfloat16, torch.float16, *([torch.float32] * current_platform.is_cpu())]


class ModelOptConfig(Fp4Layers, modelopt.ModelOptNvFp4Config):  # type: ignore[misc]
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        # Old exports leave these alone without listing them.
        vision = any(part in prefix for part in ("vision_tower", "vision_model"))
        return None if vision or self.is_layer_excluded(prefix) else declared(self.section)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        # vLLM's parser knows fewer algorithms than we do, and needs none of their differences.
        plain = config.get("quantization", config) | {"quant_algo": "NVFP4"}
        return super().from_config({"quantization": plain} if "quantization" in config else plain)


class MixedModelOptConfig(Fp4Layers, modelopt.ModelOptMixedPrecisionConfig):  # type: ignore[misc]
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        algorithm = None if self.is_layer_excluded(prefix) else self._resolve_quant_algo(prefix)
        return declared({"quant_algo": algorithm}) if algorithm else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        # Some list their layers only in the side file, and vLLM's parser wants one by now.
        return super().from_config({"quantized_layers": UNLISTED} | config)

    def maybe_update_config(self, model_name: str, **options: Any) -> None:
        if self.quantized_layers == UNLISTED:
            side = get_hf_file_to_dict("hf_quant_config.json", model_name, options.get("revision"))
            if not (side and side.get("quantization", {}).get("quantized_layers")):
                raise CheckpointError(f"{model_name}: MIXED_PRECISION needs quantized_layers")
            self.__dict__.update(self.from_config(side).__dict__)


class CompressedTensorsConfig(Fp4Layers, compressed_tensors.CompressedTensorsConfig):  # type: ignore[misc]
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            (prefix,) = self._stored_names(layer, prefix)
        found = self.get_scheme_dict(layer, prefix) or {}
        keys = [key for key in ("weights", "input_activations") if found.get(key)]
        group = {key: found[key].model_dump(mode="json") for key in keys} | {"targets": ["own"]}
        return declared({"quant_method": "compressed-tensors", "config_groups": [group]}, "own")


class GptOssConfig(Fp4Layers, mxfp4.GptOssMxfp4Config):  # type: ignore[misc]
    """vLLM's model gives its tensors the names that ModelOpt's have."""


class MiniMaxConfig(Fp4Layers, modelopt.ModelOptMxFp8Config):  # type: ignore[misc]
    """Its other layers are MXFP8."""


class QuarkConfig(Fp4Layers, quark.QuarkConfig):  # type: ignore[misc]
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        # vLLM keeps this copy in its own names.
        return declared(self.quant_config, self._stored_names(layer, prefix)[0])


class _Unquantized(QuantizationConfig):  # type: ignore[misc]
    @classmethod
    def get_name(cls) -> str:
        return "anyfp4"

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class AutoRoundConfig(Fp4Layers, _Unquantized):
    """vLLM's own config for it takes only integers."""


CONFIGS: dict[str, Any] = {
    "modelopt": ModelOptConfig,
    "compressed-tensors": CompressedTensorsConfig,
    "gpt-oss": GptOssConfig,
    "minimax": MiniMaxConfig,
    "quark": QuarkConfig,
    "auto-round": AutoRoundConfig,
}


def config_for(config: dict[str, Any]) -> Any:
    asked_precision()  # A wrong one is refused before anything loads.
    section = config.get("quantization", config)
    if section.get("quant_method") == "gpt_oss_mxfp4":  # vLLM has renamed it by now.
        section = section | {"quant_method": "mxfp4"}
    if section.get("quant_method") == DEEPSEEK_V4:  # and this too
        from .deepseek_v4 import DeepseekV4Config

        kind: Any = DeepseekV4Config
    elif str(section.get("quant_algo")).upper() == "MIXED_PRECISION":
        kind = MixedModelOptConfig
    else:
        declaration = _declaration(section)
        kind = CONFIGS[declaration["dialect"]]
        if kind is ModelOptConfig and not declaration["scheme"]:
            raise CheckpointError(f"the quant_algo {section['quant_algo']!r} is not FP4")
    result = kind.from_config(config)
    result.section = section
    return result
