"""Makes SGLang build a model with our layers, and load it from the library's reader."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.configs import update_config
from sglang.srt.layers import quantization
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.model_executor import model_runner
from sglang.srt.model_loader import loader
from sglang.srt.models.mixtral import MixtralForCausalLM
from sglang.srt.runtime_context import get_server_args

from .._hub import find_folder
from .._source import FUSED, Source
from .._tensors import Named
from .arguments import require_known_release
from .methods import Fp4LinearMethod, Fp4MoeMethod


class AnyFp4Config(QuantizationConfig):  # type: ignore[misc]
    def __init__(self, source: Source, fused: dict[str, list[str]]) -> None:
        super().__init__()
        self.source, self.packed_modules_mapping = source, FUSED | fused

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, FusedMoE):
            described = self.source.experts_in(prefix)
            return Fp4MoeMethod(self.source, described) if described["op"] == "moe" else None
        if not isinstance(layer, LinearBase):
            return None
        if self.source.tag(prefix, self.packed_modules_mapping):
            return Fp4LinearMethod(self.source, prefix)
        return UnquantizedLinearMethod()

    def can_fuse_shared_expert(self) -> bool:
        return False

    def get_name(self) -> str:
        return "anyfp4"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        on_cpu = get_server_args().device == "cpu"
        return [torch.bfloat16, torch.float16, *([torch.float32] * on_cpu)]

    def get_scaled_act_names(self) -> list[str]:
        return []

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        raise ValueError("--quantization anyfp4 needs SGLang's default loader")


def _get_quant_config(
    original: Callable[..., Any], model_config: Any, load_config: Any, fused: Any, *rest: Any
) -> Any:
    if model_config.quantization != "anyfp4":
        return original(model_config, load_config, fused, *rest)
    hub = {"revision": model_config.revision, "cache_dir": load_config.download_dir}
    source = Source(find_folder(model_config.model_path, **hub))
    source.refuse_overrides(json.loads(get_server_args().json_model_override_args))
    cache = get_server_args().kv_cache_dtype
    if cache not in ("auto", "bf16", "bfloat16") and source.has_cache_scales():
        raise ValueError(
            f"--quantization anyfp4 doesn't support --kv-cache-dtype {cache} with a checkpoint's "
            "own scales"
        )
    model_config.anyfp4_source = source
    return AnyFp4Config(source, dict(fused))


def _get_all_weights(self: Any, original: Any, model_config: Any, model: Any) -> Named:
    if model_config.quantization != "anyfp4":
        yield from original(self, model_config, model)
        return
    source = vars(model_config).pop("anyfp4_source")
    source.account_for(model)
    for module in model.modules():
        if isinstance(getattr(module, "quant_method", None), Fp4LinearMethod):
            module.quant_method.expect_bias(module)
    # New weights for a running server would never reach the packed ones.
    model._derived_weight_cache_error = "--quantization anyfp4 doesn't support updating weights"
    yield from source.tensors()


def _unpadded_heads(pad: Callable[..., Any], config: Any, load_config: Any, ranks: int) -> Any:
    """On a CPU, SGLang pads them to suit the ranks. It must still run: models read what it sets."""
    return pad(config, load_config, 1 if config.quantization == "anyfp4" else ranks)


def _unpadded_mlps(pad: Callable[..., Any], config: Any, *rest: Any) -> Any:
    """It widens these to suit its own kernels. A vision tower's config has no quantization."""
    return config if getattr(config, "quantization", None) == "anyfp4" else pad(config, *rest)


def _with_fused_experts(find: Callable[..., Any], model_config: Any) -> Any:
    """For a quantization that it doesn't know, SGLang makes Mixtral's experts of linear layers."""
    found = find(model_config)
    if model_config.quantization == "anyfp4" and found[1] == "QuantMixtralForCausalLM":
        return MixtralForCausalLM, "MixtralForCausalLM"
    return found


@functools.cache
def _install() -> None:
    require_known_release()
    for table in (quantization.QUANTIZATION_METHODS, quantization.CPU_QUANTIZATION_METHODS):
        table["anyfp4"] = AnyFp4Config
    loader.get_quant_config = functools.partial(_get_quant_config, loader.get_quant_config)
    find = loader.get_model_architecture
    loader.get_model_architecture = functools.partial(_with_fused_experts, find)
    default = loader.DefaultModelLoader
    default._get_all_weights = functools.partialmethod(_get_all_weights, default._get_all_weights)
    pad = model_runner.adjust_config_with_unaligned_cpu_tp
    model_runner.adjust_config_with_unaligned_cpu_tp = functools.partial(_unpadded_heads, pad)
    pad = update_config.update_intermediate_size
    update_config.update_intermediate_size = functools.partial(_unpadded_mlps, pad)


def take_over(model_config: Any) -> None:
    """SGLang sees no declaration, and so takes none of the paths for its own FP4 kernels."""
    if model_config.is_draft_model:
        raise ValueError(
            "--quantization anyfp4 doesn't support a draft model: give it one of SGLang's own with "
            "--speculative-draft-model-quantization"
        )
    _install()
    for config in (model_config.hf_config, model_config.hf_text_config):
        vars(config).pop("quantization_config", None)
    model_config._parse_quant_hf_config = _no_declaration


def _no_declaration() -> None:
    """Stands for what would read the file beside config.json."""
