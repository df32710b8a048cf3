"""FP4 weights as checkpoints store them."""

import sys
from dataclasses import dataclass, field

import numpy as np

from . import _arrays
from ._arguments import MlpView, WeightView
from ._arrays import Array

SCALE_DTYPES = {"nvfp4": "float8_e4m3fn", "mxfp4": "float8_e8m0fnu"}
FLOATS = ("global_scale", "input_scale", "input_scale_fp8", "pre_quant_scale", "bias")
_BLOCKS = {"nvfp4": (16, 32), "mxfp4": (32,)}


class Weight:
    """A matrix, or one for each expert: W = code x block scale x global scale.

    `codes` is uint8 [N, K/2], low nibble first unless `high_nibble_first`. `scales` is
    [N, K/block], as bytes or the format's FP8 dtype; the block follows from the shapes. Experts add
    a leading E to `codes`, `scales` and `bias`, and may add one to the other arguments.

    `input_scale` and `input_scale_fp8` are the static multipliers for FP4 and FP8 activations.
    `pre_quant_scale` [K] multiplies the input. Codes and scales are read when a layer is made.
    """

    def __init__(
        self,
        format: str,
        codes: Array,
        scales: Array,
        global_scale: Array | float = 1.0,
        input_scale: Array | float | None = None,
        bias: Array | None = None,
        *,
        input_scale_fp8: Array | float | None = None,
        pre_quant_scale: Array | None = None,
        high_nibble_first: bool = False,
    ) -> None:
        if format not in _BLOCKS:
            raise ValueError(f"unknown format {format!r}: use 'nvfp4' or 'mxfp4'")
        _require_bytes("codes", codes, ("uint8", "int8", "float4_e2m1fn_x2"))
        _require_bytes(f"{format} scales", scales, ("uint8", SCALE_DTYPES[format]))
        if codes.ndim not in (2, 3) or 0 in codes.shape:
            raise ValueError(f"codes must be [N, K/2] or [E, N, K/2], not {list(codes.shape)}")

        self.format = format
        self.codes = codes
        self.scales = scales
        self.high_nibble_first = bool(high_nibble_first)
        self.shape: tuple[int, ...] = (*codes.shape[:-1], 2 * codes.shape[-1])
        self.block = self._block_of_shapes()

        rows, columns = self.shape[-2:]
        if global_scale is None:
            raise TypeError("global_scale must be a number or an array, not None")
        self.global_scale = self._for_each_expert("global_scale", global_scale, ())
        self.input_scale = self._for_each_expert("input_scale", input_scale, ())
        self.input_scale_fp8 = self._for_each_expert("input_scale_fp8", input_scale_fp8, ())
        self.pre_quant_scale = self._for_each_expert("pre_quant_scale", pre_quant_scale, (columns,))
        self.bias = self._for_each_expert("bias", bias, (rows,))
        if not (np.isfinite(self.global_scale) & (self.global_scale > 0)).all():
            raise ValueError(f"global_scale must be finite and positive, not {global_scale}")

    def __repr__(self) -> str:
        return f"Weight({self.format!r}, shape={self.shape}, block={self.block})"

    @property
    def experts(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 1

    def _block_of_shapes(self) -> int:
        blocks = _BLOCKS[self.format]
        for block in blocks:
            if tuple(self.scales.shape) == (*self.shape[:-1], self.shape[-1] / block):
                return block
        raise ValueError(
            f"scales {list(self.scales.shape)} are not one to each "
            f"{' or '.join(map(str, blocks))} columns of {self.format} weights {list(self.shape)}"
        )

    def _for_each_expert(self, name: str, value: object, shape: tuple[int, ...]) -> Array:
        if value is None:
            return None
        values = _arrays.to_numpy(name, value, np.float32)
        full = (self.experts, *shape)
        if values.shape not in (shape, (1, *shape), full):
            raise ValueError(
                f"{name} must have shape {list(shape)} or {list(full)}, not {list(values.shape)}"
            )
        return np.ascontiguousarray(np.broadcast_to(values, full))


@dataclass
class Loan:
    """Views of weights for the library to pack, and the arrays that must outlive them."""

    device: str | None
    arrays: list[Array] = field(default_factory=list)

    def view(self, name: str, weight: Weight) -> WeightView:
        if not isinstance(weight, Weight):
            raise TypeError(f"{name} must be an anyfp4.Weight, not {type(weight).__name__}")
        floats = (
            weight.global_scale,
            weight.input_scale,
            weight.input_scale_fp8,
            weight.pre_quant_scale,
            weight.bias,
        )
        codes, scales = self._lend(weight.codes), self._lend(weight.scales)
        scale, fp4, fp8, smoothing, bias = (
            0 if values is None else _arrays.address(values) for values in floats
        )
        return WeightView(
            weight.format,
            weight.experts,
            weight.shape[-2],
            weight.shape[-1],
            weight.block,
            weight.high_nibble_first,
            codes[0],
            scales[0],
            scale,
            fp4,
            fp8,
            smoothing,
            bias,
            codes[1:] + scales[1:],
        )

    def mlp(self, prefix: str, gate: Weight | None, up: Weight, down: Weight) -> MlpView:
        return MlpView(
            None if gate is None else self.view(f"{prefix}gate", gate),
            self.view(f"{prefix}up", up),
            self.view(f"{prefix}down", down),
        )

    def _lend(self, array: Array) -> tuple[int, int, int]:
        """Its address, and the strides of its experts and of its rows."""
        if _arrays.is_tensor(array):
            torch = sys.modules["torch"]
            array = array.detach().view(torch.uint8)
            if not array.is_cuda or self.device == "cpu":
                array = array.cpu()
        *outer, row, column = _arrays.byte_strides(array)
        # Slices of a larger array, such as an engine's fused gate and up, need no copy.
        if column != 1 or row < array.shape[-1] or min(outer, default=1) <= 0:
            array, outer, row = _arrays.contiguous(array), [], 0
        self.arrays.append(array)
        if _arrays.is_tensor(array) and array.is_cuda:
            # Packing runs on a stream of its own.
            torch.cuda.current_stream(array.device).synchronize()
        return _arrays.address(array), outer[0] if outer else 0, row


def _require_bytes(name: str, array: Array, dtypes: tuple[str, ...]) -> None:
    _arrays.require_array(name, array)
    _arrays.dtype_code(name, array, dict.fromkeys(dtypes, 0))
    if _arrays.device_of(array) == "meta":
        raise ValueError(f"{name} must hold data, but is on the meta device")
