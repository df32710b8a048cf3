"""From a router's weights, or its logits, to the ids and weights that an MoE layer takes."""

import math
from typing import NamedTuple

import numpy as np

from . import _arrays, _native
from ._arguments import LogitsCall, RouteCall, nonzero, require_text
from ._arrays import FLOAT_DTYPES, Array


def router_logits(
    x: Array, weight: Array, bias: Array | None = None, *, fp32: bool = False
) -> Array:
    """[..., H], [E, H] -> [..., E]: x weight^T + bias, in their dtype or, with `fp32`, unrounded.

    It is made for decode batches. Its tiles are small, so a long batch is better left to torch.
    """
    _arrays.require_array("x", x)
    dtype = _arrays.dtype_code("x", x, FLOAT_DTYPES)
    _require_like_x("weight", weight, x)
    if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        shapes = f"{list(x.shape)} and {list(weight.shape)}"
        raise ValueError(f"x and weight must be [..., inputs] and [experts, inputs], not {shapes}")
    experts, inputs = weight.shape
    if bias is not None:
        _require_like_x("bias", bias, x)
        if tuple(bias.shape) != (experts,):
            raise ValueError(f"bias must be [{experts}], not {list(bias.shape)}")
        bias = _arrays.contiguous(bias)
    device = _arrays.device_of(x)
    alignment = x.itemsize if device == "cpu" else 16
    x, stride = _arrays.in_rows(x, alignment)
    if _arrays.row_stride(weight, alignment) != inputs:
        weight = _arrays.fresh_copy(weight)
    logits = _arrays.empty_like(x, (*x.shape[:-1], experts), "float32" if fp32 else None)
    call = LogitsCall(
        device,
        math.prod(x.shape[:-1]),
        experts,
        inputs,
        _arrays.address(x),
        stride,
        _arrays.address(weight),
        0 if bias is None else _arrays.address(bias),
        _arrays.address(logits),
        dtype,
        FLOAT_DTYPES["float32"] if fp32 else dtype,
        _arrays.current_stream(x),
    )
    _native.router_logits(call)
    return logits


def route(
    logits: Array,
    top_k: int,
    scoring: str = "softmax",
    *,
    normalize: bool = True,
    scale: float = 1.0,
    logit_bias: Array | None = None,
    correction_bias: Array | None = None,
    expert_scale: Array | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    padding: Array | None = None,
) -> tuple[Array, Array]:
    """[..., E] -> int32 ids and FP32 weights, both [..., top_k], best first.

    An expert's score is the "softmax", "sigmoid" or "sqrt_softplus" of logits + `logit_bias`.
    Experts are chosen by score + `correction_bias`, from the `top_groups` of `groups` whose two
    best add up to most. A weight is the score, over the chosen scores' sum if `normalize`, times
    `scale` and `expert_scale`. The three arrays are [E], and are read in place if they are FP32.

    `padding`, [...] of bool, marks tokens that only pad the batch. They get ids of -1.
    """
    prepared = prepare(
        logits,
        top_k,
        scoring,
        normalize=normalize,
        scale=scale,
        logit_bias=logit_bias,
        correction_bias=correction_bias,
        expert_scale=expert_scale,
        groups=groups,
        top_groups=top_groups,
        padding=padding,
    )
    _native.route(prepared.call)
    return prepared.ids, prepared.weights


class Prepared(NamedTuple):
    call: RouteCall
    ids: Array
    weights: Array
    inputs: list[Array | None]  # that the call points into


def prepare(
    logits: Array,
    top_k: int,
    scoring: str,
    *,
    normalize: bool = True,
    scale: float = 1.0,
    logit_bias: Array | None = None,
    correction_bias: Array | None = None,
    expert_scale: Array | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    padding: Array | None = None,
) -> Prepared:
    _arrays.require_array("logits", logits)
    dtype = _arrays.dtype_code("logits", logits, FLOAT_DTYPES)
    if logits.ndim == 0:
        raise ValueError("logits must be [..., experts], not a scalar")
    require_text("scoring", scoring)
    experts = logits.shape[-1]
    top_groups = groups if top_groups is None else top_groups
    for name, count in (("top_k", top_k), ("groups", groups), ("top_groups", top_groups)):
        if not 1 <= count <= experts:
            raise ValueError(f"{name} must be at least 1 and at most {experts}, not {count}")
    scale = nonzero("scale", scale)

    logits, stride = _arrays.in_rows(logits, logits.itemsize)
    vectors = [
        _per_expert("logit_bias", logit_bias, logits),
        _per_expert("correction_bias", correction_bias, logits),
        _per_expert("expert_scale", expert_scale, logits),
        _per_token("padding", padding, logits),
    ]
    shape = (*logits.shape[:-1], top_k)
    ids = _arrays.empty_like(logits, shape, "int32")
    weights = _arrays.empty_like(logits, shape, "float32")
    addresses = [0 if vector is None else _arrays.address(vector) for vector in vectors]
    call = RouteCall(
        _arrays.device_of(logits),
        math.prod(shape[:-1]),
        experts,
        top_k,
        _arrays.address(logits),
        stride,
        dtype,
        scoring,
        bool(normalize),
        scale,
        addresses[0],
        addresses[1],
        addresses[2],
        groups,
        top_groups,
        addresses[3],
        _arrays.address(ids),
        _arrays.address(weights),
        _arrays.current_stream(logits),
    )
    return Prepared(call, ids, weights, [logits, *vectors])


def _require_beside(name: str, array: Array, other_name: str, other: Array) -> None:
    _arrays.require_array(name, array)
    if (device := _arrays.device_of(array)) != (wanted := _arrays.device_of(other)):
        raise ValueError(f"{name} is on {device}, but must be with {other_name} on {wanted}")


def _require_like_x(name: str, array: Array, x: Array) -> None:
    _require_beside(name, array, "x", x)
    _arrays.require_dtype_of_x(x, name, array)


def _per_token(name: str, marks: Array | None, logits: Array) -> Array | None:
    if marks is None:
        return None
    _require_beside(name, marks, "logits", logits)
    _arrays.dtype_code(name, marks, {"bool": 0})
    if tuple(marks.shape) != tuple(logits.shape[:-1]):
        raise ValueError(f"{name} must be {list(logits.shape[:-1])}, not {list(marks.shape)}")
    return _arrays.contiguous(marks)


def _per_expert(name: str, vector: Array | None, logits: Array) -> Array | None:
    if vector is None:
        return None
    _require_beside(name, vector, "logits", logits)
    _arrays.dtype_code(name, vector, FLOAT_DTYPES)
    if tuple(vector.shape) != (logits.shape[-1],):
        raise ValueError(f"{name} must be [{logits.shape[-1]}], not {list(vector.shape)}")
    in_fp32 = vector.float() if _arrays.is_tensor(vector) else np.asarray(vector, np.float32)
    return _arrays.contiguous(in_fp32)
