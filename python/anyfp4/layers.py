"""Linear and mixture-of-experts layers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from . import _arrays, _native, routing
from ._arguments import Routing, layer_options, moe_options
from ._arrays import FLOAT_DTYPES, ID_DTYPES, Array
from ._layer import Layer, Plan, map_of
from ._storage import Storage
from .weight import Loan, Weight

__all__ = ["Linear", "MoE", "Plan"]

_NO_ROUTING = Routing()


class Linear(Layer):
    """y = x W^T + bias. A list of weights, such as [q, k, v], is fused along N.

    With an `activation`, as for `MoE`, it is an MLP's first half: [gate, up] gives
    activation(gate x, up x), and "relu2" takes one weight.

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
        activation: str | None = None,
        alpha: float | None = None,
        limit: float | None = None,
        beta: float | None = None,
        linear_beta: float | None = None,
        workspace_limit: int | None = None,
        layout: str | None = None,
        batch_invariant: bool = False,
    ) -> None:
        options = layer_options(device, precision, layout, workspace_limit, batch_invariant)
        loan = Loan(options.device)
        parts = weight if isinstance(weight, Sequence) else [weight]
        views = [loan.view("weight", part) for part in parts]
        constants = {"alpha": alpha, "limit": limit, "beta": beta, "linear_beta": linear_beta}
        if activation is None:
            if given := [name for name, value in constants.items() if value is not None]:
                raise ValueError(f"{given[0]} is a constant of an activation, but there is none")
            make = partial(_native.linear, views, options)
        elif len(views) in (1, 2):
            gate = views[0] if len(views) == 2 else None
            function = moe_options(activation, False, **constants)
            make = partial(_native.activated, gate, views[-1], function, options)
        else:
            raise ValueError(f"an activation takes [gate, up] or one weight, not {len(views)}")
        self._adopt(Storage.packed_by(make))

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
        eager = self._storage.eager
        if eager and out is workspace is kernel is None and (y := eager.linear(x)) is not None:
            return y
        self._check_input(x)
        return self._run(x, _NO_ROUTING, out, workspace, kernel)

    def workspace_bytes(self, tokens: int) -> int:
        """Enough for any call with at most this many tokens."""
        return self._storage.native().workspace_bytes(tokens, 1)

    def plan(self, tokens: int, *, dtype: object = "bfloat16", kernel: str | None = None) -> Plan:
        return self._plan(tokens, 1, dtype, kernel)


class MoE(Layer):
    """y = routed_scale x the sum over a token's slots of weight x down(activation(gate x, up x)).

    `activation` is "swiglu", "swiglu_clamped", "swiglu_step", "gpt_oss", "geglu", "situ", or
    "relu2" with no gate. `alpha`, `limit`, `beta` and `linear_beta` replace its constants. With
    `weights_on_input`, router weights multiply each expert's input instead of its output.
    `expert_map` gives the local expert, or -1, of each global id.

    `shared` is {"gate": ..., "up": ..., "down": ...}: one more MLP, of any width, with the same
    format and activation. Its output is added for every token, without `routed_scale`.

    `atomic_sum` lets experts add straight into a BF16 output. That saves a pass and its bytes, but
    each addition rounds, and their order varies from call to call.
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
        shared: Mapping[str, Weight] | None = None,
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
        atomic_sum: bool = False,
    ) -> None:
        if up is None or down is None:
            raise TypeError("MoE needs both up= and down=")
        moe = moe_options(
            activation,
            weights_on_input,
            alpha=alpha,
            limit=limit,
            beta=beta,
            linear_beta=linear_beta,
            routed_scale=routed_scale,
        )
        options = layer_options(
            device, precision, layout, workspace_limit, batch_invariant, atomic_sum
        )
        loan = Loan(options.device)
        routed = loan.mlp("", gate, up, down)
        always = None if shared is None else loan.mlp("shared ", *_shared_parts(shared))
        self._adopt(Storage.packed_by(partial(_native.moe, routed, always, moe, options)))
        if expert_map is not None:
            self._expert_map = self._upload_map(expert_map)

    @classmethod
    def _made_from(
        cls, weights: list[Weight], options: dict[str, Any], device: str | None
    ) -> "MoE":
        return cls(**_by_role(weights), device=device, **options)

    def _options(self) -> dict[str, Any]:
        table = self._expert_map
        return super()._options() | {"expert_map": None if table is None else table.tolist()}

    def unpack(self, device: object = None) -> dict[str, Any]:
        """The weights that it was made from, bit for bit, on its device or another. They are "up",
        "down" and, if it has them, "gate" and the dict "shared"."""
        return _by_role(self._unpack(device))

    def __call__(
        self,
        x: Array,
        expert_ids: Array,
        expert_weights: Array,
        *,
        shared_weights: Array | None = None,
        expert_map: Array | Sequence[int] | None = None,
        out: Array | None = None,
        workspace: Array | None = None,
        kernel: str | None = None,
        addend: Array | None = None,
        intermediate: Array | None = None,
    ) -> Array:
        """[M, H], [M, k], [M, k] -> [M, H]. An id that names no local expert is an empty slot.

        `shared_weights`, [M] or [M, 1], multiplies the shared expert's output. An `expert_map` here
        replaces the layer's. As int32 on the layer's device it is read in place; anything else is
        converted on every call.

        For an adapter such as LoRA, `addend`, [M, k, 2 I], is added to each slot's gate and up
        before the activation, and `intermediate`, [M, k, I], receives the activation's results.
        """
        table = self._expert_map if expert_map is None else expert_map
        options = shared_weights, out, workspace, kernel, None, addend, intermediate
        return self._route(x, expert_ids, expert_weights, table, *options)

    def from_logits(
        self,
        x: Array,
        logits: Array,
        top_k: int,
        scoring: str = "softmax",
        *,
        shared_weights: Array | None = None,
        expert_map: Array | Sequence[int] | None = None,
        out: Array | None = None,
        workspace: Array | None = None,
        kernel: str | None = None,
        **options: Any,
    ) -> Array:
        """[M, H], [M, E] -> [M, H]: the same bits as a call with what `anyfp4.route` gives for
        these `options`, in fewer launches. With an expert map, E is the map's length."""
        _arrays.require_on(self.device, "logits", logits)
        self._check_input(x)
        if logits.ndim != x.ndim or logits.shape[:-1] != x.shape[:-1]:
            raise ValueError(
                f"for x {list(x.shape)}, logits must be [tokens, experts], not {list(logits.shape)}"
            )
        router = routing.prepare(logits, top_k, scoring, **options)
        table = self._expert_map if expert_map is None else expert_map
        return self._route(
            x, router.ids, router.weights, table, shared_weights, out, workspace, kernel, router
        )

    def _route(
        self,
        x: Array,
        expert_ids: Array,
        expert_weights: Array,
        expert_map: Array | Sequence[int] | None,
        shared_weights: Array | None = None,
        out: Array | None = None,
        workspace: Array | None = None,
        kernel: str | None = None,
        router: routing.Prepared | None = None,
        addend: Array | None = None,
        intermediate: Array | None = None,
    ) -> Array:
        plain = shared_weights is out is workspace is kernel is addend is intermediate is None
        eager = self._storage.eager if plain and router is None else None
        if eager and (y := eager.moe(x, expert_ids, expert_weights, expert_map)) is not None:
            return y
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
        shares = None if shared_weights is None else self._usable_shares(shared_weights, shape[:-1])
        self._check_adapter(x, shape, addend, intermediate)
        addend = None if addend is None else _arrays.contiguous(addend)
        slots = Routing(
            shape[-1],
            _arrays.address(ids),
            _arrays.dtype_code("expert_ids", ids, ID_DTYPES),
            _arrays.address(weights),
            _arrays.dtype_code("expert_weights", weights, FLOAT_DTYPES),
            *map_of(table),
            0 if shares is None else _arrays.address(shares),
            0 if shares is None else _arrays.dtype_code("shared_weights", shares, FLOAT_DTYPES),
            0 if addend is None else _arrays.address(addend),
            0 if intermediate is None else _arrays.address(intermediate),
            None if router is None else router.call,
        )
        return self._run(x, slots, out, workspace, kernel)

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        """Enough for any call with at most these tokens and top_k."""
        return self._storage.native().workspace_bytes(tokens, top_k)

    def plan(
        self, tokens: int, top_k: int, *, dtype: object = "bfloat16", kernel: str | None = None
    ) -> Plan:
        return self._plan(tokens, top_k, dtype, kernel, self._expert_map)

    def _check_adapter(
        self, x: Array, slots: tuple[int, ...], addend: Array | None, intermediate: Array | None
    ) -> None:
        info = self._storage.info
        if addend is not None:
            self._check_like(x, "addend", addend, (*slots, info.first_rows))
        if intermediate is not None:
            self._check_like(x, "intermediate", intermediate, (*slots, info.expert_width))
            _arrays.require_writable("intermediate", intermediate)
            if not _arrays.is_contiguous(intermediate):
                raise ValueError("intermediate must be contiguous")

    def _usable_shares(self, shares: Array, tokens: tuple[int, ...]) -> Array:
        _arrays.require_on(self.device, "shared_weights", shares)
        if tuple(shares.shape) not in (tokens, (*tokens, 1)):
            raise ValueError(f"shared_weights must be {list(tokens)}, not {list(shares.shape)}")
        return _arrays.contiguous(shares)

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


def _by_role(weights: Sequence[object]) -> dict[str, Any]:
    """From the library's order: [gate], up and down, and then the same of a shared expert."""
    if len(weights) > 3:
        half = len(weights) // 2
        return _by_role(weights[:half]) | {"shared": _by_role(weights[half:])}
    return dict(zip(("gate", "up", "down")[-len(weights) :], weights, strict=True))


def _shared_parts(shared: Mapping[str, Weight]) -> tuple[Weight | None, Weight, Weight]:
    if not isinstance(shared, Mapping):
        raise TypeError(f"shared must be a dict of Weights, not {type(shared).__name__}")
    if set(shared) - {"gate"} != {"up", "down"}:
        raise ValueError(f"shared must have 'up', 'down' and perhaps 'gate', not {list(shared)}")
    return shared.get("gate"), shared["up"], shared["down"]
