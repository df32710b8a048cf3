"""What linear layers and experts share: parameters for vLLM to fill, and packing them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from vllm.config import get_current_vllm_config

from .. import nn
from .._engines import asked_precision, most_bits
from .._native import CheckpointError
from .._program import admitted
from ..weight import Weight

_Module = TypeVar("_Module", nn.Linear, nn.MoE)


@dataclass(frozen=True)
class Scheme:
    """As `anyfp4_describe_declaration` gives it."""

    format: str
    block: int
    precision: str
    precision_without_input_scale: str
    tensors: dict[str, str]  # each one's name, and the argument of `Weight` that it is
    scales_divide: bool

    def name_of(self, role: str) -> str:
        return next(name for name, own in self.tensors.items() if own == role)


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
        _refuse_what_we_cannot_honour(get_current_vllm_config())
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
        for role, values in (("codes", codes), ("scales", scales)):
            self.add(self.scheme.name_of(role), values, load).output_dim = 0

    def add_scales(self, shape: tuple[int, ...], columns: int, load: Callable[..., object]) -> None:
        """`shape` counts the parts, or the experts and their parts."""
        for name, role in self.scheme.tensors.items():
            if role == "pre_quant_scale":
                self.add(name, torch.ones(*shape, columns, dtype=torch.float32), load)
            elif role not in ("codes", "scales"):
                self.add(name, torch.full(shape, torch.nan, dtype=torch.float32), load)

    def weight(self, rows: slice, part: int, biased: bool = False) -> Weight:
        codes, scales = self.scheme.name_of("codes"), self.scheme.name_of("scales")
        if self._loads[codes] != self._loads[scales]:
            raise self.error(f"the checkpoint lacks a {codes} or a {scales}")
        arguments = {"bias": self["bias"][..., rows]} if biased else {}
        for name, role in self.scheme.tensors.items():
            if role in ("codes", "scales") or (not self._loads[name] and role != "global_scale"):
                continue
            if role == "pre_quant_scale":
                arguments[role] = self[name][..., part, :]
                continue
            values = self[name][..., part]
            if role == "global_scale" and values.isnan().any():
                raise self.error(f"a {name} is missing or NaN")
            # An input scale of 0 is one that calibration missed.
            values = 1 / values if self.scheme.scales_divide else values
            arguments[role] = values.nan_to_num(0, torch.inf)
        return Weight(
            self.scheme.format, self[codes][..., rows, :], self[scales][..., rows, :], **arguments
        )

    def precision(self) -> str:
        names = [name for name, role in self.scheme.tensors.items() if role == "input_scale"]
        # Every part needs one, from any of its experts.
        given = [~self[name].isnan().reshape(-1, self[name].shape[-1]) for name in names]
        calibrated = bool(given) and bool(torch.cat(given).any(0).all())
        return self.scheme.precision if calibrated else self.scheme.precision_without_input_scale

    def pack(
        self, module: type[_Module], make: Callable[[str, str], Any], top_k: int, *rest: "Stored"
    ) -> _Module:
        """`make` takes a precision and a device. `rest` are the layer's other matrices."""
        precision = asked_precision() or most_bits(own.precision() for own in (self, *rest))
        device = str(self[self.scheme.name_of("scales")].device)
        try:
            return module(admitted(lambda: make(precision, device), top_k))
        except CheckpointError:
            raise
        except ValueError as error:
            raise self.error(str(error)) from error

    def release(self) -> None:
        # vLLM's attention looks at a weight's dtype and device, so empty ones remain.
        for name in self._loads:
            getattr(self._layer, self._stem + name).data = self[name].new_empty(0)

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.prefix}: {cause}")
