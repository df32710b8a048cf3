"""The arrays that hold a layer's packed weights, and the library's layer that reads them."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _arrays, _native
from ._arguments import Allocate, LayerInfo, WeightInfo
from ._arrays import Array
from .weight import Weight

ALIGNMENT = 64


class _NoAllocator(Exception):
    """For a GPU, where torch is missing or was built without CUDA."""


def empty_bytes(device: str, *shape: int) -> Array:
    """A tensor if torch is in use, as it must be to call a layer on a GPU."""
    if device == "cpu" and "torch" not in sys.modules:
        size = int(np.prod(shape))
        spare = np.empty(size + ALIGNMENT, np.uint8)
        return spare[-_arrays.address(spare) % ALIGNMENT :][:size].reshape(shape)
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise _NoAllocator from None
    if device != "cpu" and not torch.cuda.is_available():
        raise _NoAllocator
    try:
        # A tensor made in inference mode wouldn't count the writes to it.
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None


def finish_work_on(array: Array) -> None:
    """The library packs and unpacks on a stream of its own. Even a new tensor's memory may be in
    use by what torch has enqueued."""
    if _arrays.is_tensor(array) and array.is_cuda:
        cuda = sys.modules["torch"].cuda
        with cuda.device(array.device):
            if cuda.is_current_stream_capturing():
                raise ValueError(
                    "a layer's storage can't be read while a graph is captured: "
                    "after changing it, call the layer once before capturing"
                )
            cuda.current_stream().synchronize()


class Storage:
    def __init__(self, native: _native.Layer, arrays: Sequence[Array]) -> None:
        """`arrays` are empty if the library has memory of its own."""
        self.arrays = tuple(arrays)
        self.info = LayerInfo(*native.info())
        self._sizes = [array.nbytes for array in arrays]
        self._tensors = [array for array in arrays if _arrays.is_tensor(array)]
        self._adopt(native)

    def _adopt(self, native: _native.Layer) -> None:
        tensors = self._tensors
        self.eager = _native.Eager(native, sys.modules["torch"], tensors) if tensors else None
        self._native, self._seen = native, self._marks()

    @classmethod
    def packed_by(cls, make: Callable[[Allocate | None], _native.Layer]) -> "Storage":
        arrays = []

        def allocate(device: str, rows: int, row_bytes: int) -> int:
            arrays.append(empty_bytes(device, rows, row_bytes))
            finish_work_on(arrays[-1])
            return _arrays.address(arrays[-1])

        try:
            native = make(allocate)
        except _NoAllocator:
            return cls(make(None), [])
        if LayerInfo(*native.info()).experts == 0:
            arrays = [own.squeeze_(0) if _arrays.is_tensor(own) else own[0] for own in arrays]
        return cls(native, arrays)

    def _marks(self) -> list[tuple[int, int]]:
        return [
            (own.data_ptr(), 0 if own.is_inference() else own._version) for own in self._tensors
        ]

    def addresses(self) -> list[int]:
        return [_arrays.address(array) for array in self.arrays]

    def native(self) -> _native.Layer:
        """The library's layer, bound again if torch has written to the arrays or moved them."""
        if self._marks() != self._seen:
            self.refresh()
        return self._native

    def refresh(self) -> None:
        self._adopt(self._bind(self.arrays))

    def on(self, arrays: Sequence[Array]) -> "Storage":
        """The same layer on other arrays, which hold packed weights already."""
        return Storage(self._bind(arrays), arrays)

    def _bind(self, arrays: Sequence[Array]) -> _native.Layer:
        for array in arrays:
            _arrays.require_on(self.info.device, "the layer's storage", array)
            if _arrays.dtype_name(array) != "uint8" or not _arrays.is_contiguous(array):
                raise ValueError("a layer's storage must be contiguous uint8")
        if (sizes := [array.nbytes for array in arrays]) != self._sizes:
            raise ValueError(f"the layer's storage must have {self._sizes} bytes, not {sizes}")
        for array in arrays[-1:]:
            finish_work_on(array)
        return self._native.rebound([_arrays.address(array) for array in arrays])

    def weight_infos(self) -> list[WeightInfo]:
        native = self.native()
        return [WeightInfo(*native.weight_info(i)) for i in range(self.info.weight_count)]

    def experts_of(self, index: int) -> tuple[int, ...]:
        """A weight's leading dimension, which a linear layer's and a shared expert's lack."""
        is_shared = self.info.shared_rows > 0 and 2 * index >= self.info.weight_count
        return (self.info.experts,) if self.info.experts and not is_shared else ()

    def unpack(self, device: str) -> list[Weight]:
        return [self._unpack(i, info, device) for i, info in enumerate(self.weight_infos())]

    def _unpack(self, index: int, info: WeightInfo, device: str) -> Weight:
        experts = self.experts_of(index)
        # The CPU's unpacking can't write to a GPU.
        where = device if device == self.info.device else "cpu"
        codes = empty_bytes(where, *experts, info.rows, info.columns // 2)
        scales = empty_bytes(where, *experts, info.rows, info.columns // info.block)
        for array in (codes, *self.arrays[-1:]):
            finish_work_on(array)
        floats = self._fill(index, info, _arrays.address(codes), _arrays.address(scales))
        if where != device:
            codes, scales = (
                sys.modules["torch"].as_tensor(own).to(device) for own in (codes, scales)
            )
        return Weight(
            info.format, codes, scales, high_nibble_first=info.high_nibble_first, **floats
        )

    def floats(self) -> list[dict[str, Any]]:
        """All of each weight but its codes and block scales."""
        for array in self.arrays[-1:]:
            finish_work_on(array)
        return [self._fill(i, info, 0, 0) for i, info in enumerate(self.weight_infos())]

    def _fill(self, index: int, info: WeightInfo, codes: int, scales: int) -> dict[str, Any]:
        experts = self.experts_of(index)
        floats = {
            name: np.empty((*experts, *shape), np.float32) if present else None
            for name, shape, present in (
                ("global_scale", (), True),
                ("input_scale", (), info.has_input_scale),
                ("input_scale_fp8", (), info.has_input_scale_fp8),
                ("pre_quant_scale", (info.columns,), info.has_pre_quant_scale),
                ("bias", (info.rows,), info.has_bias),
            )
        }
        addresses = [0 if own is None else _arrays.address(own) for own in floats.values()]
        self.native().unpack(index, [codes, scales, *addresses])
        return floats
