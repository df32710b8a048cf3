"""DeepSeek-V4, which calls itself FP8. It is apart, since vLLM's config imports the whole model."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import get_quantization_config

from .dialects import DEEPSEEK_V4, Fp4Layers, declared
from .loading import Scheme
from .options import unsupported


# vLLM has a class of that name for each platform.
class DeepseekV4Config(Fp4Layers, get_quantization_config(DEEPSEEK_V4)):  # type: ignore[misc]
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        # Such a back end's experts never ask for a method, so any layer must speak for them.
        if "mega_moe" in (backend := get_current_vllm_config().kernel_config.moe_backend):
            raise unsupported(f"the moe_backend {backend}, which has experts of its own")
        if not isinstance(layer, RoutedExperts):
            return None
        # Model Optimizer's export leaves the experts of its draft layers as they were.
        stored = self._layers.get(prefix, {}).get("format") if self._layers else self.moe_quant_algo
        if str(stored).upper() == "NVFP4":
            return declared({"quant_algo": "NVFP4"})
        (name,) = self._stored_names(layer, prefix)
        return declared({"quant_method": "fp8"}, name, expert_dtype=self.expert_dtype)
