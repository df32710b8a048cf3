"""TensorRT-LLM's options, as far as they bear on our layers."""

from operator import attrgetter
from typing import Any

from .._source import Source

# Where its ModelLoader keeps each, and what it may be. Any other value moves, replaces or reads
# weights in a way that ours aren't made for, or asks for kernels of TensorRT-LLM's own.
ALLOWED: dict[str, tuple[str, tuple[object, ...]]] = {
    "context_parallel_size": ("mapping.cp_size", (1,)),
    "enable_attention_dp": ("mapping.enable_attention_dp", (False,)),
    "enable_locality_domains": ("llm_args.enable_locality_domains", (False,)),
    "enable_min_latency": ("llm_args.enable_min_latency", (False,)),
    "force_dynamic_quantization": ("llm_args.force_dynamic_quantization", (False,)),
    "load_format": ("llm_args.load_format.name", ("AUTO",)),
    "lora_config": ("lora_config", (None,)),
    "moe_cluster_parallel_size": ("mapping.moe_cluster_size", (1,)),
    "moe_config.backend": ("llm_args.moe_config.backend", ("AUTO", "CUTLASS")),
    "moe_config.load_balancer": ("llm_args.moe_config.load_balancer", (None,)),
    "sleep_config": ("model_weights_memory_tag", (None,)),
    "speculative_config": ("spec_config", (None,)),
}


def refuse_what_we_cannot_honour(model_loader: Any, source: Source) -> None:
    for option, (place, allowed) in ALLOWED.items():
        if (value := attrgetter(place)(model_loader)) not in allowed:
            shown = f"={value}" if isinstance(value, str | int) else ""
            raise ValueError(f"anyfp4 doesn't support {option}{shown}")
    source.refuse_overrides(model_loader.llm_args.model_kwargs or {})
    cache = model_loader.llm_args.kv_cache_config.dtype
    if cache != "auto" and source.has_cache_scales():
        raise ValueError(
            f"anyfp4 doesn't support kv_cache_config.dtype={cache} with a checkpoint's own scales"
        )
