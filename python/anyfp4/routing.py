"""From a router's logits to the ids and weights that an MoE layer takes."""

import math
from typing import NamedTuple

import numpy as np

from . import _arrays, _native
from ._arguments import RouteCall, nonzero, require_text
from ._arrays import FLOAT_DTYPES, Array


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
) -> tuple[Array, Array]:
    """[..., E] -> int32 ids and FP32 weights, both [..., top_k], best first.

    An expert's score is the "softmax", "sigmoid" or "sqrt_softplus" of logits + `logit_bias`.
    Experts are chosen by score + `correction_bias`, from the `top_groups` of `groups` whose two
    best add up to most. A weight is the score, over the chosen scores' sum if `normalize`, times
    `scale` and `expert_scale`. The three arrays are [E], and are read in place if they are FP32.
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

    stride = _arrays.row_stride(logits, logits.itemsize)
    if stride is None:
        logits, stride = _arrays.fresh_copy(logits), experts
    vectors = [
        _per_expert("logit_bias", logit_bias, logits),
        _per_expert("correction_bias", correction_bias, logits),
        _per_expert("expert_scale", expert_scale, logits),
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
        _arrays.address(ids),
        _arrays.address(weights),
        _arrays.current_stream(logits),
    )
    return Prepared(call, ids, weights, [logits, *vectors])


def _per_expert(name: str, vector: Array | None, logits: Array) -> Array | None:
    if vector is None:
        return None
    _arrays.require_array(name, vector)
    _arrays.dtype_code(name, vector, FLOAT_DTYPES)
    if (device := _arrays.device_of(vector)) != _arrays.device_of(logits):
        raise ValueError(f"{name} is on {device}, but logits are on {_arrays.device_of(logits)}")
    if tuple(vector.shape) != (logits.shape[-1],):
        raise ValueError(f"{name} must be [{logits.shape[-1]}], not {list(vector.shape)}")
    in_fp32 = vector.float() if _arrays.is_tensor(vector) else np.asarray(vector, np.float32)
    return _arrays.contiguous(in_fp32)
