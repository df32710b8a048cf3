"""Parameters for vLLM to fill with a matrix, and the weights that they then hold."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._native import CheckpointError
from ..weight import Weight
from .memory import arrays_to_load_into
from .options import Options, unsupported

MATRIX = ("codes", "scales")
SMALL_SCALE = {"nvfp4": 1, "mxfp4": 118}  # the bytes of 2^-9


@dataclass(frozen=True)
class Scheme:
    """As `anyfp4_describe_declaration` gives it."""

    format: str
    block: int
    precision: str
    precision_without_input_scale: str
    tensors: dict[str, str]  # each one's name, and the argument of `Weight` that it is
    scales_divide: bool
    static_input_scales: bool

    def name_of(self, role: str) -> str:
        return next(name for name, own in self.tensors.items() if own == role)


class Stored:
    """One matrix of a layer, or one for each expert, as this rank's share of the checkpoint.

    Its rows may be several fused parts, each with scales of its own. Every scale starts as NaN, so
    one that the checkpoint lacks is noticed.
    """

    def __init__(
        self, scheme: Scheme, layer: Any, prefix: str, options: Options, stem: str = ""
    ) -> None:
        self.scheme, self.prefix, self.options = scheme, prefix, options
        self._layer, self._stem = layer, stem
        self._loads: Counter[str] = Counter()
        self._rows: list[slice] = []  # of each part that was packed
        self._released: dict[str, torch.Tensor] = {}

    def __getitem__(self, name: str) -> torch.Tensor:
        return getattr(self._layer, self._stem + name).data

    def add(self, name: str, values: torch.Tensor, load: Callable[..., object]) -> Any:
        # vLLM may pass these two by name.
        def checked(param: Any, loaded_weight: torch.Tensor, *args: Any, **options: Any) -> object:
            if self._released:  # CUDA graphs hold the packed weights' addresses and scales.
                raise unsupported("reloading weights")
            if param.itemsize == 1:
                if loaded_weight.itemsize != 1:
                    raise self.error(f"it is declared FP4, but its {name} is {loaded_weight.dtype}")
                loaded_weight = loaded_weight.view(param.dtype)
            result = load(param, loaded_weight, *args, **options)
            # Of another rank's experts, vLLM may skip the codes and still bring the scales.
            self._loads[name] += result is not False
            return result

        checked.supports_moe_loading = True  # type: ignore[attr-defined]
        parameter = torch.nn.Parameter(values, requires_grad=False)
        parameter.weight_loader = checked
        self._layer.register_parameter(self._stem + name, parameter)
        self._loads[name] = 0
        return parameter

    def add_matrix(self, shape: tuple[int, ...], load: Callable[..., object]) -> None:
        *rows, columns = shape
        shapes = (*rows, columns // 2), (*rows, columns // self.scheme.block)
        codes, scales = arrays_to_load_into(*shapes, options=self.options)
        codes.zero_()
        scales.fill_(0xFF)
        if self.scheme.format == "nvfp4":
            scales = scales.view(torch.float8_e4m3fn)
        for role, values in (("codes", codes), ("scales", scales)):
            self.add(self.scheme.name_of(role), values, load).output_dim = 0

    def add_scales(self, shape: tuple[int, ...], columns: int, load: Callable[..., object]) -> None:
        """`shape` counts the parts, or the experts and their parts."""
        for name, role in self.scheme.tensors.items():
            if role == "pre_quant_scale":
                self.add(name, torch.ones(*shape, columns, dtype=torch.float32), load)
            elif role not in MATRIX:
                self.add(name, torch.full(shape, torch.nan, dtype=torch.float32), load)

    def fill_at_random(self) -> None:
        """vLLM's dummy scales may be negative. These are small, so that outputs stay finite."""
        for name, role in self.scheme.tensors.items():
            if role == "codes":
                self[name].random_(generator=torch.Generator(self[name].device).manual_seed(0))
            elif role == "scales":
                self[name].view(torch.uint8).fill_(SMALL_SCALE[self.scheme.format])
            else:
                self[name].fill_(1)

    def weight(self, rows: slice, part: int, biased: bool = False) -> Weight:
        codes, scales = map(self.scheme.name_of, MATRIX)
        if self._loads[codes] != self._loads[scales]:
            raise self.error(f"the checkpoint lacks a {codes} or a {scales}")
        arguments = {"bias": self["bias"][..., rows]} if biased else {}
        static = self.options.static_scales and self.scheme.static_input_scales
        for name, role in self.scheme.tensors.items():
            if role == "global_scale":
                if self[name][..., part].isnan().any():
                    raise self.error(f"a {name} is missing or NaN")
                arguments[role] = self._multipliers(name, part)
            elif role == "pre_quant_scale":
                if (self[name] != 1).any():
                    arguments[role] = self[name][..., part, :]
            elif role not in MATRIX and static and not self[name].isnan().all():
                arguments[role] = self._multipliers(name, part)
        self._rows.append(rows)
        return Weight(
            self.scheme.format, self[codes][..., rows, :], self[scales][..., rows, :], **arguments
        )

    def _multipliers(self, name: str, part: int) -> torch.Tensor:
        values = self[name][..., part]
        # An input scale of 0 is one that calibration missed.
        return (1 / values if self.scheme.scales_divide else values).nan_to_num(0, torch.inf)

    def precision(self) -> str:
        names = [name for name, role in self.scheme.tensors.items() if role == "input_scale"]
        # Every part needs one, from any of its experts.
        given = [~self[name].isnan().reshape(-1, self[name].shape[-1]) for name in names]
        calibrated = bool(given) and bool(torch.cat(given).any(0).all())
        return self.scheme.precision if calibrated else self.scheme.precision_without_input_scale

    def is_offloaded(self) -> bool:
        codes = getattr(self._layer, self._stem + self.scheme.name_of("codes"))
        return getattr(codes, "_vllm_is_uva_offloaded", False)

    def release(self) -> None:
        """The host keeps what unpacking can't give back bit for bit, and the matrix's shapes."""
        for name in self._loads:
            values, role = self[name], self.scheme.tensors.get(name)
            if role in MATRIX or (role == "pre_quant_scale" and (values == 1).all()):
                values = torch.ones((), dtype=values.dtype, device="cpu").expand(values.shape)
            self._released[name] = values.cpu()
            # vLLM's attention looks at a weight's dtype and device, so empty ones remain.
            getattr(self._layer, self._stem + name).data = self[name].new_empty(0)

    def restored(self, unpacked: Iterator[tuple[torch.Tensor, ...]]) -> dict[str, torch.Tensor]:
        """Its parameters as they were loaded. It takes each of its parts' codes and scales."""
        tensors = {name: values.contiguous() for name, values in self._released.items()}
        for rows in self._rows:
            for role, values in zip(MATRIX, next(unpacked), strict=True):
                tensors[self.scheme.name_of(role)].view(torch.uint8)[..., rows, :] = values
        return {self._stem + name: values for name, values in tensors.items()}

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.prefix}: {cause}")


def gate_and_up(moe: Any, rows: int) -> list[slice]:
    """Where vLLM keeps them among the rows of an expert's first matrix."""
    if not moe.is_act_and_mul:
        return [slice(None)]
    if moe.activation.value == "swigluoai":
        return [slice(0, None, 2), slice(1, None, 2)]
    return [slice(rows // 2), slice(rows // 2, None)]
