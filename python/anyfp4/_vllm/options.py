"""vLLM's options, as far as they bear on our layers. Each is followed, or refused by name."""

from dataclasses import dataclass
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config, quantization
from vllm.utils.platform_utils import is_uva_available

from .._engines import asked_precision, most_bits

# What `quantization_config` may ask for: its precision, and whether static scales still count.
ACTIVATIONS = {
    "fp8_per_tensor_static": ("a8", True),
    "fp8_per_tensor_dynamic": ("a8", False),
    "fp8_per_token": ("a8", False),
    "mxfp8": ("a8", False),
    "mxfp4": ("a4", False),
    "nvfp4_per_token": ("a4", False),
}


@dataclass(frozen=True)
class Options:
    engine: str  # tells it from others in the process
    precision: str | None  # None leaves it to the checkpoint
    static_scales: bool
    batch_invariant: bool
    balanced: bool  # whether experts move between ranks
    may_route: bool  # in vLLM's place
    adapted: bool  # whether LoRA may reach the layer
    offloads: bool
    pooled: bool  # whether weights load inside sleep mode's pool
    dummy: bool
    sharded: bool


def unsupported(what: str) -> ValueError:
    return ValueError(f"--quantization anyfp4 doesn't support {what}")


def options_for(kind: str, prefix: str) -> Options:
    """`kind` is "linear" or "moe"."""
    config = get_current_vllm_config()
    _refuse_what_we_cannot_honour(config)
    precision, static_scales = _activations(config, kind)
    balanced = kind == "moe" and config.parallel_config.enable_eplb
    # CUDA graphs outlive a move. With fewer bits, they would keep the static scales and the choice
    # of kernels that suited the rank's first experts.
    asked = [own for own in (precision, asked_precision(), balanced and "a16") if own]
    return Options(
        config.instance_id,
        most_bits(asked) if asked else None,
        static_scales,
        envs.VLLM_BATCH_INVARIANT,
        balanced,
        # Our router's last bits aren't vLLM's, and it doesn't report the experts that it chose.
        may_route=not (envs.VLLM_BATCH_INVARIANT or balanced or config.aux_output_config.enabled),
        adapted=_is_adapted(config.lora_config, kind, prefix),
        offloads=config.offload_config.uva.cpu_offload_gb > 0,
        pooled=config.model_config.enable_cumem_allocator,
        dummy=config.load_config.load_format == "dummy",
        sharded=loads_sharded_state(),
    )


def loads_sharded_state() -> bool:
    load_format = get_current_vllm_config().load_config.load_format
    return load_format in ("sharded_state", "runai_streamer_sharded")


def gathers_tokens(moe: Any) -> bool:
    """Whether a rank's experts see other rows than the rest of its layer does."""
    return bool(moe.dp_size > 1 or moe.pcp_size > 1 or moe.is_sequence_parallel)


def overridden_keys() -> dict[str, Any]:
    overrides = get_current_vllm_config().model_config.hf_overrides
    return overrides if isinstance(overrides, dict) else {}  # A draft model has a function.


def _is_adapted(lora: Any, kind: str, prefix: str) -> bool:
    if lora is None or kind == "linear":  # Its parts may be targets under other names.
        return lora is not None
    from vllm.lora.utils import is_in_target_modules

    return bool(is_in_target_modules(prefix, lora.target_modules))


def _asked_activation(config: Any, kind: str) -> tuple[Any, bool]:
    """For the layer that is being built, and whether one was given at all."""
    if ask := getattr(quantization, "user_activation_override", None):
        return ask(kind, config)  # type: ignore[no-any-return]
    # vLLM 0.32 has none for single layers, and can't tell a null from silence.
    key = getattr(getattr(config.model_config.quantization_config, kind, None), "activation", None)
    return key, key is not None


def _activations(config: Any, kind: str) -> tuple[str | None, bool]:
    key, given = _asked_activation(config, kind)
    if key is None:
        return "a16" if given else None, True
    names = quantization.QUANT_KEY_NAMES
    name = next((name for name, own in names.items() if own == key), str(key))
    if name not in ACTIVATIONS:
        usable = ", ".join(ACTIVATIONS)
        raise unsupported(f"quantization_config.{kind}.activation {name}: use one of {usable}")
    return ACTIVATIONS[name]


def _refuse_what_we_cannot_honour(config: Any) -> None:
    offload = config.offload_config
    has_uva = is_uva_available() and not envs.VLLM_WEIGHT_OFFLOADING_DISABLE_UVA
    asked = {
        "elastic expert parallelism": config.parallel_config.enable_elastic_ep,
        # These two copy parameters to the GPU for each call, and packed weights aren't parameters.
        "offloading by prefetch: use --cpu-offload-gb": offload.prefetch.offload_group_size,
        "--cpu-offload-gb without UVA": offload.uva.cpu_offload_gb and not has_uva,
    }
    for name, wanted in asked.items():
        if wanted:
            raise unsupported(name)
