"""What vLLM finds under our name. It hands each checkpoint to the config for its dialect."""

from typing import Any

from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from .._native import CheckpointError


class AnyFp4Config(QuantizationConfig):  # type: ignore[misc]
    def __new__(cls) -> "AnyFp4Config":
        """vLLM makes one only for a checkpoint that declares no quantization."""
        raise CheckpointError("the model is not quantized: run `anyfp4 quantize` on it first")

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant != "anyfp4":
            return None
        if hf_quant_cfg["quant_method"] == "mxfp4" and hf_config.model_type != "gpt_oss":
            raise CheckpointError(f"gpt-oss's dialect isn't supported for {hf_config.model_type!r}")
        return user_quant

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        from . import dialects

        return dialects.config_for(config)
