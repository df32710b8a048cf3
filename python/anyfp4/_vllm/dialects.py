"""vLLM's own config for each dialect, but with our methods for its FP4 layers.

Each inherits the ignore lists, FP8 layers, KV-cache scales and name that vLLM's models look for.
"""

import os
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import modelopt, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from .._native import CheckpointError
from .linear import Fp4LinearMethod
from .loading import COMPRESSED_TENSORS, MODELOPT, Scheme
from .moe import Fp4MoeMethod

# As in src/checkpoint/modelopt.cpp.
MODELOPT_SCHEMES = {
    "NVFP4": Scheme("nvfp4", 16, "a4", MODELOPT),
    "NVFP4_AWQ": Scheme("nvfp4", 16, "a4", MODELOPT),
    "W4A16_NVFP4": Scheme("nvfp4", 16, "a16", MODELOPT),
    "W4A8_NVFP4_FP8": Scheme("nvfp4", 32, "a8", MODELOPT),
    "W4A8_MXFP4_FP8": Scheme("mxfp4", 32, "a8", MODELOPT),
    "MXFP4": Scheme("mxfp4", 32, "a16", MODELOPT),
}
UNLISTED: dict[str, Any] = {"": {}}


class _Fp4Layers:
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        raise NotImplementedError

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts) and (
            scheme := self.scheme_of(layer, prefix)
        ):
            method = Fp4MoeMethod if isinstance(layer, RoutedExperts) else Fp4LinearMethod
            return method(scheme, layer, prefix)
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        from vllm.platforms import current_platform

        return [torch.bfloat16, torch.float16, *([torch.float32] * current_platform.is_cpu())]


def _modelopt_scheme(algorithm: object) -> Scheme | None:
    name = str(algorithm).upper()
    if "FP4" in name and name not in MODELOPT_SCHEMES:
        raise CheckpointError(f"the quant_algo {algorithm!r} is not supported")
    return MODELOPT_SCHEMES.get(name)


class ModelOptConfig(_Fp4Layers, modelopt.ModelOptNvFp4Config):  # type: ignore[misc]
    scheme: Scheme

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        # Old exports leave these alone without listing them.
        vision = any(part in prefix for part in ("vision_tower", "vision_model"))
        return None if vision or self.is_layer_excluded(prefix) else self.scheme


class MixedModelOptConfig(_Fp4Layers, modelopt.ModelOptMixedPrecisionConfig):  # type: ignore[misc]
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        if self.is_layer_excluded(prefix):
            return None
        return _modelopt_scheme(self._resolve_quant_algo(prefix))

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


class CompressedTensorsConfig(_Fp4Layers, compressed_tensors.CompressedTensorsConfig):  # type: ignore[misc]
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            prefix = f"{prefix}.0.{layer.ckpt_down_proj_name}"
        group = self.get_scheme_dict(layer, prefix) or {}
        weights, inputs = group.get("weights"), group.get("input_activations")
        if not weights or (weights.type, weights.num_bits) != ("float", 4):
            return None
        if weights.group_size not in (16, 32):
            raise CheckpointError(f"{prefix}: group_size {weights.group_size} is not supported")
        bits = inputs.num_bits if inputs and inputs.type == "float" else 16
        format = "nvfp4" if weights.strategy == "tensor_group" else "mxfp4"
        return Scheme(format, weights.group_size, f"a{bits}", COMPRESSED_TENSORS)


class GptOssConfig(_Fp4Layers, mxfp4.GptOssMxfp4Config):  # type: ignore[misc]
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        # vLLM's model gives its tensors the names that ModelOpt's have.
        return MODELOPT_SCHEMES["MXFP4"] if isinstance(layer, RoutedExperts) else None


def config_for(config: dict[str, Any]) -> Any:
    if (precision := os.environ.get("ANYFP4_PRECISION")) not in (None, "", "a16", "a8", "a4"):
        raise ValueError(f"ANYFP4_PRECISION is {precision!r}: use a16, a8 or a4")
    method, section = config.get("quant_method"), config.get("quantization", config)
    if method == "compressed-tensors":
        for key in ("transform_config", "sparsity_config"):
            if config.get(key):
                raise CheckpointError(f"a checkpoint with a {key} is not supported")
        return CompressedTensorsConfig.from_config(config)
    if method in ("mxfp4", "gpt_oss_mxfp4"):
        return GptOssConfig.from_config(config)
    algorithm = section.get("quant_algo")
    if str(algorithm).upper() == "MIXED_PRECISION":
        return MixedModelOptConfig.from_config(config)
    if scheme := _modelopt_scheme(algorithm):
        # vLLM's parser knows fewer algorithms than we do, and needs none of their differences.
        plain = section | {"quant_algo": "NVFP4"}
        result = ModelOptConfig.from_config(plain if section is config else {"quantization": plain})
        result.scheme = scheme
        return result
    raise CheckpointError(
        "anyfp4 serves FP4 checkpoints of ModelOpt, compressed-tensors and gpt-oss, "
        f"but this one is {algorithm or method!r}"
    )
