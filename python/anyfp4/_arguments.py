"""The C API's structs, as the extension takes them. Arrays are addresses, and 0 is null."""

from typing import NamedTuple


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


class LayerOptions(NamedTuple):
    device: str | None
    precision: str | None
    layout: str | None


class MoeOptions(NamedTuple):
    activation: str
    alpha: float
    limit: float
    beta: float
    linear_beta: float
    routed_scale: float
    weights_on_input: bool


class Routing(NamedTuple):
    top_k: int = 1
    ids: int = 0
    ids_dtype: int = 0
    weights: int = 0
    weights_dtype: int = 0
    expert_map: int = 0
    expert_map_size: int = 0


def layer_options(device: object, precision: str | None, layout: str | None) -> LayerOptions:
    """`device` may be a `torch.device`."""
    for name, value in (("precision", precision), ("layout", layout)):
        if value is not None and not isinstance(value, str):
            raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return LayerOptions(None if device is None else str(device), precision, layout)
