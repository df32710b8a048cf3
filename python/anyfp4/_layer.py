"""What linear and MoE layers share: their storage, their copies, and a call's arrays."""

import copy
import hashlib
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from . import _arrays
from ._arguments import MoeOptions, Routing
from ._arrays import FLOAT_DTYPES, Array
from ._storage import Storage, empty_bytes
from .weight import Weight

_LayerType = TypeVar("_LayerType", bound="Layer")

_DTYPE_NAMES = FLOAT_DTYPES | {"bf16": 0, "fp16": 1, "fp32": 2}


@dataclass(frozen=True)
class Plan:
    """The kernel that a call runs, and why not the others."""

    tokens: int
    kernel: str
    precision: str  # what runs
    allowed_precision: str
    device: str
    image: str
    layout: str
    gemms: list[dict[str, int]]
    notes: list[str]
    rejected: dict[str, str]
    workspace_bytes: int
    kernel_after_tune: str = ""  # for a layer made after `anyfp4 tune` has admitted native kernels

    def __str__(self) -> str:
        lines = [f"{self.kernel} at {self.precision} for {self.tokens} token(s) on {self.device}"]
        lines += [f"  {note}" for note in self.notes]
        lines += [f"  not {kernel}: {reason}" for kernel, reason in self.rejected.items()]
        return "\n".join(lines)


class Layer:
    device: str
    precision: str
    inputs: int
    outputs: int
    experts: int
    packed_bytes: int
    _expert_map: Array | None = None

    @classmethod
    def _around(cls: type[_LayerType], storage: Storage) -> _LayerType:
        layer = cls.__new__(cls)
        layer._adopt(storage)
        return layer

    def _adopt(self, storage: Storage) -> None:
        self._storage, info = storage, storage.info
        self.device, self.precision, self.experts = info.device, info.precision, info.experts
        self.inputs, self.outputs, self.packed_bytes = info.inputs, info.outputs, info.packed_bytes

    @property
    def storage(self) -> tuple[Array, ...]:
        """The packed weights, as uint8. An MoE's are [experts, bytes], and a row stands alone."""
        if not self._storage.arrays:
            raise RuntimeError("storage on a GPU needs torch, built with CUDA")
        return self._storage.arrays

    def refresh(self) -> None:
        """Reads again what kernels are chosen by, after a write to `storage` that torch didn't
        count, such as one through `.data`. It waits for the device."""
        self._storage.refresh()

    def _unpack(self, device: object) -> list[Weight]:
        return self._storage.unpack(str(device or (self.device if self._storage.arrays else "cpu")))

    @classmethod
    def _made_from(
        cls: type[_LayerType], weights: list[Weight], options: dict[str, Any], device: str | None
    ) -> _LayerType:
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        info = self._storage.info
        options: dict[str, Any] = {
            "precision": self.precision,
            "workspace_limit": info.workspace_limit or None,
        }
        if info.batch_invariant:
            options["batch_invariant"] = True
        if info.atomic_sum:
            options["atomic_sum"] = True
        if info.experts or info.activates:
            given = MoeOptions(*self._storage.native().moe_options())._asdict()
            if info.activates:
                del given["routed_scale"]
            options |= {name: value for name, value in given.items() if value}
        return options

    def _recipe(self) -> tuple[list[Weight], dict[str, Any]]:
        """All that makes such a layer on any device."""
        return self._unpack("cpu"), self._options()

    def _to(self: _LayerType, device: str) -> _LayerType:
        return self._made_from(*self._recipe(), device)

    def _like(self: _LayerType, weights: list[Weight]) -> _LayerType:
        options = self._options() | {"layout": self._storage.info.layout}
        return self._made_from(weights, options, self.device)

    def _on(self: _LayerType, arrays: Sequence[Array]) -> _LayerType:
        layer = self._around(self._storage.on(arrays))
        layer._expert_map = self._expert_map
        return layer

    def _form(self) -> str:
        """Names all that a call's result depends on, but for the storage and the expert map."""
        options = self._options() | {"expert_map": None, "layout": self._storage.info.layout}
        weights = [
            info._replace(has_input_scale=False, has_input_scale_fp8=False)
            for info in self._storage.weight_infos()
        ]
        return hashlib.sha256(repr((self.experts, weights, options)).encode()).hexdigest()[:15]

    def __copy__(self: _LayerType) -> _LayerType:
        layer = self._around(self._storage)
        layer._expert_map = self._expert_map
        return layer

    def __deepcopy__(self: _LayerType, memo: dict[int, Any]) -> _LayerType:
        arrays = [empty_bytes(self.device, *array.shape) for array in self.storage]
        for new, old in zip(arrays, self.storage, strict=True):
            new[...] = sys.modules["torch"].as_tensor(old) if _arrays.is_tensor(new) else old
        layer = self._on(arrays)
        layer._expert_map = copy.deepcopy(self._expert_map, memo)
        return layer

    def __reduce__(self) -> tuple[Any, ...]:
        return self._made_from, (*self._recipe(), self.device)

    def __repr__(self) -> str:
        experts = f"experts={self.experts}, " if self.experts else ""
        return (
            f"{type(self).__name__}({experts}inputs={self.inputs}, outputs={self.outputs}, "
            f"precision={self.precision!r}, device={self.device!r})"
        )

    def _plan(
        self, tokens: int, top_k: int, dtype: object, kernel: str | None, table: Array | None = None
    ) -> Plan:
        name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
        if name not in _DTYPE_NAMES:
            raise ValueError(f"dtype must be {' or '.join(FLOAT_DTYPES)}, not {dtype}")
        address, size = map_of(table)
        routing = Routing(top_k, expert_map=address, expert_map_size=size)
        report = self._storage.native().plan(tokens, _DTYPE_NAMES[name], routing, kernel)
        return Plan(**json.loads(report))

    def _check_input(self, x: Array) -> None:
        _arrays.require_on(self.device, "x", x)
        if x.ndim == 0 or x.shape[-1] != self.inputs:
            raise ValueError(f"x must be [..., {self.inputs}], not {list(x.shape)}")

    def _check_like(self, x: Array, name: str, array: Array, shape: tuple[int, ...]) -> None:
        _arrays.require_on(self.device, name, array)
        _arrays.require_dtype_of_x(x, name, array)
        if tuple(array.shape) != shape:
            raise ValueError(f"{name} must be {list(shape)}, not {list(array.shape)}")

    def _output_for(self, x: Array, out: Array | None) -> tuple[Array, int]:
        shape = (*x.shape[:-1], self.outputs)
        if out is None:
            return _arrays.empty_like(x, shape), self.outputs
        self._check_like(x, "out", out, shape)
        _arrays.require_writable("out", out)
        stride = _arrays.row_stride(out, out.itemsize)
        if stride is None:
            raise ValueError("the rows of out must be contiguous and evenly spaced")
        return out, stride

    def _run(
        self,
        x: Array,
        routing: Routing,
        out: Array | None,
        workspace: Array | None,
        kernel: str | None,
    ) -> Array:
        dtype = _arrays.dtype_code("x", x, FLOAT_DTYPES)
        out, out_stride = self._output_for(x, out)
        tokens = math.prod(x.shape[:-1])
        x, x_stride = _arrays.in_rows(x, x.itemsize if self.device == "cpu" else 16)

        native = self._storage.native()
        if workspace is not None:
            _arrays.require_on(self.device, "workspace", workspace)
            _arrays.require_writable("workspace", workspace)
            if not _arrays.is_contiguous(workspace):
                raise ValueError("workspace must be contiguous")
        elif needed := native.call_workspace_bytes(tokens, dtype, routing, kernel):
            workspace = _arrays.empty_like(x, (-(-needed // x.itemsize),))

        native.run(
            tokens,
            dtype,
            (_arrays.address(x), x_stride),
            (_arrays.address(out), out_stride),
            (0, 0) if workspace is None else (_arrays.address(workspace), workspace.nbytes),
            routing,
            _arrays.current_stream(x),
            kernel,
        )
        return out


def map_of(table: Array | None) -> tuple[int, int]:
    return (0, 0) if table is None else (_arrays.address(table), len(table))
