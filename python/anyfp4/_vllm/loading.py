"""What linear layers and experts share: parameters for vLLM to fill, and packing them."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from vllm.config import get_current_vllm_config

from .. import nn
from .._native import CheckpointError
from .._program import admitted
from ..weight import Weight

_Module = TypeVar("_Module", nn.Linear, nn.MoE)


@dataclass(frozen=True)
class Names:
    """What a dialect calls a matrix's tensors. Its block scales are always `weight_scale`."""

    codes: str
    global_scale: str
    input_scale: str
    scales_divide: bool


MODELOPT = Names("weight", "weight_scale_2", "input_scale", False)
COMPRESSED_TENSORS = Names("weight_packed", "weight_global_scale", "input_global_scale", True)


@dataclass(frozen=True)
class Scheme:
    format: str
    block: int
    precision: str
    names: Names


def _refuse_what_we_cannot_honour(config: Any) -> None:
    offload = config.offload_config
    asked = {
        "LoRA": config.lora_config is not None,
        "expert load balancing (EPLB)": config.parallel_config.enable_eplb,
        "CPU offloading": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "sleep mode": config.model_config.enable_sleep_mode,
        f"--load-format {config.load_config.load_format}": config.load_config.load_format
        in ("dummy", "sharded_state"),
    }
    for name, wanted in asked.items():
        if wanted:
            raise ValueError(f"--quantization anyfp4 doesn't support {name}")


class Stored:
    """One matrix of a layer, or one for each expert, as this rank's share of the checkpoint.

    Its rows may be several fused parts, each with scales of its own. Every scale starts as NaN, so
    one that the checkpoint lacks is noticed.
    """

    def __init__(self, scheme: Scheme, layer: Any, prefix: str, stem: str = "") -> None:
        self._config = get_current_vllm_config()
        _refuse_what_we_cannot_honour(self._config)
        self.scheme, self.prefix = scheme, prefix
        self._layer, self._stem = layer, stem
        self._loads: Counter[str] = Counter()

    def __getitem__(self, name: str) -> torch.Tensor:
        return getattr(self._layer, self._stem + name).data

    def add(self, name: str, values: torch.Tensor, load: Callable[..., object]) -> Any:
        # vLLM may pass these two by name.
        def checked(param: Any, loaded_weight: torch.Tensor, *args: Any, **options: Any) -> object:
            if param.itemsize == 1:
                if loaded_weight.itemsize != 1:
                    raise self.error(f"it is declared FP4, but its {name} is {loaded_weight.dtype}")
                loaded_weight = loaded_weight.view(param.dtype)
            self._loads[name] += 1
            return load(param, loaded_weight, *args, **options)

        checked.supports_moe_loading = True  # type: ignore[attr-defined]
        parameter = torch.nn.Parameter(values, requires_grad=False)
        parameter.weight_loader = checked
        self._layer.register_parameter(self._stem + name, parameter)
        self._loads[name] = 0
        return parameter

    def add_matrix(self, shape: tuple[int, ...], load: Callable[..., object]) -> None:
        *rows, columns = shape
        codes = torch.zeros(*rows, columns // 2, dtype=torch.uint8)
        scales = torch.full((*rows, columns // self.scheme.block), 0xFF, dtype=torch.uint8)
        if self.scheme.format == "nvfp4":
            scales = scales.view(torch.float8_e4m3fn)
        for name, values in ((self.scheme.names.codes, codes), ("weight_scale", scales)):
            self.add(name, values, load).output_dim = 0

    def add_scales(self, shape: tuple[int, ...], columns: int, load: Callable[..., object]) -> None:
        """`shape` counts the parts, or the experts and their parts."""
        for name in (self.scheme.names.global_scale, self.scheme.names.input_scale):
            self.add(name, torch.full(shape, torch.nan, dtype=torch.float32), load)
        self.add("pre_quant_scale", torch.ones(*shape, columns, dtype=torch.float32), load)

    def weight(self, rows: slice, part: int, biased: bool = False) -> Weight:
        names = self.scheme.names
        if self._loads[names.codes] != self._loads["weight_scale"]:
            raise self.error(f"the checkpoint lacks a {names.codes} or a weight_scale")

        def multiplier(name: str, needed: bool) -> torch.Tensor | None:
            values = self[name][..., part]
            if not needed and not self._loads[name]:
                return None
            if values.isnan().any():
                raise self.error(f"a {name} is missing or NaN")
            return 1 / values if names.scales_divide else values

        global_scale = multiplier(names.global_scale, self.scheme.format == "nvfp4")
        input_scale = multiplier(names.input_scale, False)
        fp8 = self.scheme.precision == "a8"
        smoothed = self._loads["pre_quant_scale"] > 0
        return Weight(
            self.scheme.format,
            self[names.codes][..., rows, :],
            self["weight_scale"][..., rows, :],
            1.0 if global_scale is None else global_scale,
            None if fp8 else input_scale,
            self["bias"][..., rows] if biased else None,
            input_scale_fp8=input_scale if fp8 else None,
            pre_quant_scale=self["pre_quant_scale"][..., part, :] if smoothed else None,
        )

    def pack(self, module: type[_Module], make: Callable[[str, str], Any], top_k: int) -> _Module:
        """`make` takes a precision and a device."""
        precision = os.environ.get("ANYFP4_PRECISION") or self.scheme.precision
        device = str(self["weight_scale"].device)
        try:
            packed = module(admitted(lambda: make(precision, device), top_k))
        except CheckpointError:
            raise
        except ValueError as error:
            raise self.error(str(error)) from error
        # A compiled graph holds handles, so vLLM's cache of graphs must be keyed by them.
        self._config.additional_config.setdefault("anyfp4_first_handle", packed.handle)
        return packed

    def release(self) -> None:
        # vLLM's attention looks at a weight's dtype and device, so empty ones remain.
        for name in self._loads:
            getattr(self._layer, self._stem + name).data = self[name].new_empty(0)
        # Packed weights aren't torch's, so the next layer can't use memory that torch holds.
        torch.cuda.empty_cache()

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.prefix}: {cause}")
