"""The C API's structs, as the extension takes them. Arrays are addresses, and 0 is null."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# From a device, rows and a row's bytes to an address.
Allocate = Callable[[str, int, int], int]


class WeightView(NamedTuple):
    format: str
    experts: int
    rows: int
    columns: int
    block: int
    high_nibble_first: bool
    codes: int
    scales: int
    global_scale: int
    input_scale: int
    input_scale_fp8: int
    pre_quant_scale: int
    bias: int
    strides: tuple[int, int, int, int]  # of the codes' experts and rows, and then of the scales'


class MlpView(NamedTuple):
    gate: WeightView | None
    up: WeightView
    down: WeightView


class WeightInfo(NamedTuple):
    format: str
    rows: int
    columns: int
    block: int
    high_nibble_first: bool
    has_input_scale: bool
    has_input_scale_fp8: bool
    has_pre_quant_scale: bool
    has_bias: bool


class LayerInfo(NamedTuple):
    device: str
    precision: str
    layout: str
    inputs: int
    outputs: int
    experts: int
    packed_bytes: int
    workspace_limit: int
    weight_count: int
    batch_invariant: bool
    activates: bool
    shared_rows: int
    expert_width: int
    first_rows: int
    atomic_sum: bool


class LayerOptions(NamedTuple):
    device: str | None
    precision: str | None
    layout: str | None
    workspace_limit: int
    batch_invariant: bool
    atomic_sum: bool


class MoeOptions(NamedTuple):
    activation: str
    alpha: float
    limit: float
    beta: float
    linear_beta: float
    routed_scale: float = 0.0
    weights_on_input: bool = False


class LogitsCall(NamedTuple):
    device: str
    tokens: int
    experts: int
    inputs: int
    x: int
    x_stride: int
    weight: int
    bias: int
    logits: int
    dtype: int
    logits_dtype: int
    stream: int


class RouteCall(NamedTuple):
    device: str
    tokens: int
    experts: int
    top_k: int
    logits: int
    logits_stride: int
    logits_dtype: int
    scoring: str
    normalize: bool
    scale: float
    logit_bias: int
    correction_bias: int
    expert_scale: int
    groups: int
    top_groups: int
    padding: int
    ids: int
    weights: int
    stream: int


class Routing(NamedTuple):
    top_k: int = 1
    ids: int = 0
    ids_dtype: int = 0
    weights: int = 0
    weights_dtype: int = 0
    expert_map: int = 0
    expert_map_size: int = 0
    shared_weights: int = 0
    shared_weights_dtype: int = 0
    addend: int = 0
    intermediate: int = 0
    route: RouteCall | None = None


def require_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")


def nonzero(name: str, value: float) -> float:
    """To the C API, zero means "the default"."""
    if np.float32(value) == 0:
        raise ValueError(f"{name} must not be zero")
    return float(value)


def moe_options(activation: str, weights_on_input: bool, **numbers: float | None) -> MoeOptions:
    require_text("activation", activation)
    given = {name: 0.0 if own is None else nonzero(name, own) for name, own in numbers.items()}
    return MoeOptions(activation, weights_on_input=bool(weights_on_input), **given)


def layer_options(
    device: object,
    precision: str | None,
    layout: str | None,
    workspace_limit: int | None,
    batch_invariant: bool,
    atomic_sum: bool = False,
) -> LayerOptions:
    """`device` may be a `torch.device`."""
    for name, value in (("precision", precision), ("layout", layout)):
        if value is not None:
            require_text(name, value)
    if workspace_limit is not None and operator.index(workspace_limit) < 1:
        raise ValueError(f"workspace_limit must be positive, not {workspace_limit}")
    where = None if device is None else str(device)
    limit = workspace_limit or 0
    return LayerOptions(where, precision, layout, limit, bool(batch_invariant), bool(atomic_sum))
