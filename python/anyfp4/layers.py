"""Linear and mixture-of-experts layers."""

import copy
import hashlib
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from . import _arrays, _native
from ._arguments import MoeOptions, Routing, layer_options, nonzero, require_text
from ._arrays import FLOAT_DTYPES, ID_DTYPES, Array
from ._storage import Storage, empty_bytes
from .weight import Loan, Weight

_LayerType = TypeVar("_LayerType", bound="_Layer")

_DTYPE_NAMES = FLOAT_DTYPES | {"bf16": 0, "fp16": 1, "fp32": 2}
_NO_ROUTING = Routing()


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


class _Layer:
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
        options = {"precision": self.precision, "workspace_limit": info.workspace_limit or None}
        return options | ({"batch_invariant": True} if info.batch_invariant else {})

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
        report = self._storage.native().plan(
            tokens, top_k, _DTYPE_NAMES[name], kernel, *_map_of(table)
        )
        return Plan(**json.loads(report))

    def _check_input(self, x: Array) -> None:
        _arrays.require_on(self.device, "x", x)
        if x.ndim == 0 or x.shape[-1] != self.inputs:
            raise ValueError(f"x must be [..., {self.inputs}], not {list(x.shape)}")

    def _output_for(self, x: Array, out: Array | None) -> tuple[Array, int]:
        shape = (*x.shape[:-1], self.outputs)
        if out is None:
            return _arrays.empty_like(x, shape), self.outputs
        _arrays.require_on(self.device, "out", out)
        _arrays.require_writable("out", out)
        if _arrays.dtype_name(out) != _arrays.dtype_name(x):
            raise TypeError(f"out must be {x.dtype}, as x is, not {out.dtype}")
        if tuple(out.shape) != shape:
            raise ValueError(f"out must be {list(shape)}, not {list(out.shape)}")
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
        plain = out is None and not isinstance(x, np.ndarray)
        if plain and x.is_contiguous() and x.data_ptr() % 16 == 0:
            # In decoding the host sets the pace, and such a tensor needs no more checks.
            out, out_stride = x.new_empty(*x.shape[:-1], self.outputs), self.outputs
            tokens, x_stride = x.numel() // self.inputs, self.inputs
        else:
            out, out_stride = self._output_for(x, out)
            tokens = math.prod(x.shape[:-1])
            x_stride = _arrays.row_stride(x, x.itemsize if self.device == "cpu" else 16) or 0
            if x_stride == 0:
                x, x_stride = _arrays.fresh_copy(x), self.inputs

        native = self._storage.native()
        if workspace is not None:
            _arrays.require_on(self.device, "workspace", workspace)
            _arrays.require_writable("workspace", workspace)
            if not _arrays.is_contiguous(workspace):
                raise ValueError("workspace must be contiguous")
        elif needed := native.workspace_bytes(tokens, routing.top_k):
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


class Linear(_Layer):
    """y = x W^T + bias. A list of weights, such as [q, k, v], is fused along N.

    `precision` is the lowest activation precision allowed. `device` defaults to the current GPU if
    there is one, else the CPU. A call that would need more than `workspace_limit` bytes runs in
    pieces. With `batch_invariant`, a token's bits don't depend on the rest of its batch. `layout`
    forces a packed layout, for tests.
    """

    def __init__(
        self,
        weight: Weight | Sequence[Weight],
        precision: str | None = "a16",
        device: object = None,
        *,
        workspace_limit: int | None = None,
        layout: str | None = None,
        batch_invariant: bool = False,
    ) -> None:
        options = layer_options(device, precision, layout, workspace_limit, batch_invariant)
        loan = Loan(options.device)
        parts = weight if isinstance(weight, Sequence) else [weight]
        views = [loan.view("weight", part) for part in parts]
        self._adopt(Storage.packed_by(partial(_native.linear, views, options)))

    @classmethod
    def _made_from(
        cls, weights: list[Weight], options: dict[str, Any], device: str | None
    ) -> "Linear":
        return cls(weights, device=device, **options)

    def unpack(self, device: object = None) -> list[Weight]:
        """The weights that it was made from, bit for bit, on its device or another."""
        return self._unpack(device)

    def __call__(
        self,
        x: Array,
        *,
        out: Array | None = None,
        workspace: Array | None = None,
        kernel: str | None = None,
    ) -> Array:
        """[..., K] -> [..., N]. `kernel` forces one by name."""
        self._check_input(x)
        return self._run(x, _NO_ROUTING, out, workspace, kernel)

    def workspace_bytes(self, tokens: int) -> int:
        """Enough for any call with at most this many tokens."""
        return self._storage.native().workspace_bytes(tokens, 1)

    def plan(self, tokens: int, *, dtype: object = "bfloat16", kernel: str | None = None) -> Plan:
        return self._plan(tokens, 1, dtype, kernel)


class MoE(_Layer):
    """y = routed_scale x the sum over a token's slots of weight x down(activation(gate x, up x)).

    `activation` is "swiglu", "swiglu_clamped", "swiglu_step", "gpt_oss", "geglu", "situ", or
    "relu2" with no gate. `alpha`, `limit`, `beta` and `linear_beta` replace its constants. With
    `weights_on_input`, router weights multiply each expert's input instead of its output.
    `expert_map` gives the local expert, or -1, of each global id.
    """

    def __init__(
        self,
        gate: Weight | None = None,
        up: Weight | None = None,
        down: Weight | None = None,
        activation: str = "swiglu",
        precision: str | None = "a16",
        device: object = None,
        *,
        expert_map: Array | Sequence[int] | None = None,
        weights_on_input: bool = False,
        routed_scale: float = 1.0,
        alpha: float | None = None,
        limit: float | None = None,
        beta: float | None = None,
        linear_beta: float | None = None,
        workspace_limit: int | None = None,
        layout: str | None = None,
        batch_invariant: bool = False,
    ) -> None:
        if up is None or down is None:
            raise TypeError("MoE needs both up= and down=")
        require_text("activation", activation)
        moe_options = MoeOptions(
            activation,
            _constant("alpha", alpha),
            _constant("limit", limit),
            _constant("beta", beta),
            _constant("linear_beta", linear_beta),
            _constant("routed_scale", routed_scale),
            bool(weights_on_input),
        )
        options = layer_options(device, precision, layout, workspace_limit, batch_invariant)
        loan = Loan(options.device)
        gate_view = None if gate is None else loan.view("gate", gate)
        up_view, down_view = loan.view("up", up), loan.view("down", down)
        make = partial(_native.moe, gate_view, up_view, down_view, moe_options, options)
        self._adopt(Storage.packed_by(make))
        if expert_map is not None:
            self._expert_map = self._upload_map(expert_map)

    @classmethod
    def _made_from(
        cls, weights: list[Weight], options: dict[str, Any], device: str | None
    ) -> "MoE":
        *gate, up, down = weights
        return cls(gate[0] if gate else None, up, down, device=device, **options)

    def _options(self) -> dict[str, Any]:
        given = MoeOptions(*self._storage.native().moe_options())._asdict()
        table = self._expert_map
        return super()._options() | {
            **{name: value for name, value in given.items() if value},
            "expert_map": None if table is None else table.tolist(),
        }

    def unpack(self, device: object = None) -> dict[str, Weight]:
        """The weights that it was made from, bit for bit, on its device or another. They are "up",
        "down" and, if it has one, "gate"."""
        weights = self._unpack(device)
        return dict(zip(("gate", "up", "down")[-len(weights) :], weights, strict=True))

    def __call__(
        self,
        x: Array,
        expert_ids: Array,
        expert_weights: Array,
        *,
        expert_map: Array | Sequence[int] | None = None,
        out: Array | None = None,
        workspace: Array | None = None,
        kernel: str | None = None,
    ) -> Array:
        """[M, H], [M, k], [M, k] -> [M, H]. An id that names no local expert is an empty slot.

        An `expert_map` here replaces the layer's. As int32 on the layer's device it is read in
        place; anything else is converted on every call.
        """
        table = self._expert_map if expert_map is None else expert_map
        return self._route(x, expert_ids, expert_weights, table, out, workspace, kernel)

    def _route(
        self,
        x: Array,
        expert_ids: Array,
        expert_weights: Array,
        expert_map: Array | Sequence[int] | None,
        out: Array | None = None,
        workspace: Array | None = None,
        kernel: str | None = None,
    ) -> Array:
        self._check_input(x)
        _arrays.require_on(self.device, "expert_ids", expert_ids)
        _arrays.require_on(self.device, "expert_weights", expert_weights)
        shape = tuple(expert_ids.shape)
        if not shape or shape[:-1] != tuple(x.shape[:-1]) or shape != tuple(expert_weights.shape):
            raise ValueError(
                f"for x {list(x.shape)}, expert_ids and expert_weights must both be "
                f"[tokens, top_k], not {list(shape)} and {list(expert_weights.shape)}"
            )
        ids, weights = _arrays.contiguous(expert_ids), _arrays.contiguous(expert_weights)
        table = None if expert_map is None else self._usable_map(expert_map)
        routing = Routing(
            shape[-1],
            _arrays.address(ids),
            _arrays.dtype_code("expert_ids", ids, ID_DTYPES),
            _arrays.address(weights),
            _arrays.dtype_code("expert_weights", weights, FLOAT_DTYPES),
            *_map_of(table),
        )
        return self._run(x, routing, out, workspace, kernel)

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        """Enough for any call with at most these tokens and top_k."""
        return self._storage.native().workspace_bytes(tokens, top_k)

    def plan(
        self, tokens: int, top_k: int, *, dtype: object = "bfloat16", kernel: str | None = None
    ) -> Plan:
        return self._plan(tokens, top_k, dtype, kernel, self._expert_map)

    def _usable_map(self, table: Any) -> Array:
        in_place = (
            (_arrays.is_tensor(table) or isinstance(table, np.ndarray))
            and table.ndim == 1
            and len(table) > 0
            and _arrays.dtype_name(table) == "int32"
            and _arrays.device_of(table) == self.device
        )
        return _arrays.contiguous(table) if in_place else self._upload_map(table)

    def _upload_map(self, given: object) -> Array:
        table = _arrays.to_numpy("expert_map", given, np.int64)
        if table.ndim != 1 or table.size == 0:
            raise ValueError(f"expert_map must be [global experts], not {list(table.shape)}")
        if table.max() >= self.experts:
            raise ValueError(f"expert_map names expert {table.max()}, but there are {self.experts}")
        table = np.maximum(table, -1).astype(np.int32)
        if self.device == "cpu":
            return table
        import torch

        return torch.from_numpy(table).to(self.device)


def _map_of(table: Array | None) -> tuple[int, int]:
    return (0, 0) if table is None else (_arrays.address(table), len(table))


def _constant(name: str, value: float | None) -> float:
    return 0.0 if value is None else nonzero(name, value)
