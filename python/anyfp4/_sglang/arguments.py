"""SGLang's options, as far as they bear on our layers."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from .._boms import has_boms, lasting_stand_in
from .._engines import asked_precision

RELEASE = "1.0."
# Any other value moves, replaces or reads weights in a way that ours aren't made for.
ALLOWED: dict[str, tuple[object, ...]] = {
    "cpu_offload_gb": (0,),
    "dwdp_size": (1,),
    "elastic_ep_backend": (None,),
    "enable_eplb": (False,),
    "enable_lora": (None, False),
    "enable_memory_saver": (False,),
    "enable_paged_experts": (False,),
    "enforce_shared_experts_fusion": (False,),
    "ep_num_redundant_experts": (0,),
    "init_expert_location": ("trivial",),
    "kt_weight_path": (None,),
    "load_format": ("auto", "safetensors"),
    "lora_paths": (None, []),
    "moe_a2a_backend": (None, "none"),
    "moe_runner_backend": ("auto", "triton"),
    "offload_group_size": (-1,),
    "startup_weight_load_mode": ("serial",),
    "weight_cache_mode": ("off",),
}


def require_known_release() -> None:
    if not (found := version("sglang")).startswith(RELEASE):
        raise ValueError(f"--quantization anyfp4 needs SGLang {RELEASE}x, not {found}")


def settle(arguments: Any) -> None:
    """Before SGLang works out its defaults."""
    require_known_release()
    asked_precision()
    for name, allowed in ALLOWED.items():
        if (value := getattr(arguments, name)) not in allowed:
            option = f"--{name.replace('_', '-')} {value}".removesuffix(" True")
            raise ValueError(f"--quantization anyfp4 doesn't support {option}")
    # With that runner, routing gives plain ids and weights. None of its kernels runs.
    arguments.moe_runner_backend, arguments.moe_a2a_backend = "triton", "none"
    arguments.disable_shared_experts_fusion = True
    if has_boms(folder := Path(arguments.model_path)):
        arguments.served_model_name = arguments.served_model_name or arguments.model_path
        arguments.model_path = lasting_stand_in(folder)
