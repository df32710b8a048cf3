"""Gradients through frozen layers, to their input and to the router's weights.

They are those of the dequantized layer, whatever precision the forward pass ran at. Nothing but
the inputs is kept for the backward pass, which expands some rows or one expert at a time.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional

from . import layers
from .weight import SCALE_DTYPES, Weight

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1 = (*_MAGNITUDES, *(-own for own in _MAGNITUDES))
_MOST_EXPANDED = 1 << 24  # weights of a linear layer


def expand(
    weight: Weight, dtype: torch.dtype, expert: int = 0, rows: slice = slice(None)
) -> torch.Tensor:
    """One matrix's values, with its `pre_quant_scale`."""
    codes, scales = (
        torch.as_tensor(own).view(weight.experts, *own.shape[-2:])[expert, rows]
        for own in (weight.codes, weight.scales)
    )
    table = torch.tensor(_E2M1, dtype=torch.float32, device=codes.device)
    pairs = torch.cartesian_prod(table, table)  # A byte's row has its high nibble's value first.
    values = functional.embedding(codes.int(), pairs if weight.high_nibble_first else pairs.flip(1))
    values = values.view(*scales.shape, weight.block)
    values *= scales.view(getattr(torch, SCALE_DTYPES[weight.format])).float()[..., None]
    values = values.flatten(1).mul_(float(weight.global_scale[expert]))
    if weight.pre_quant_scale is not None:
        values *= values.new_tensor(weight.pre_quant_scale[expert])
    return values.to(dtype)


def _activate(gate: Any, up: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    kind, limit = options["activation"], options.get("limit", math.inf)
    if kind == "relu2":
        return up.relu().square()
    if kind == "geglu":
        return functional.gelu(gate, approximate="tanh") * up
    if kind == "situ":
        beta, linear = options["beta"], options["linear_beta"]
        return beta * (gate / beta).tanh() * gate.sigmoid() * linear * (up / linear).tanh()
    up = up.clamp(-limit, limit)
    if kind == "swiglu_step":
        return functional.silu(gate).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    return gate * (options["alpha"] * gate).sigmoid() * (up + 1 if kind == "gpt_oss" else up)


def _project(weight: Weight, x: torch.Tensor, expert: int = 0, rows: slice = slice(None)) -> Any:
    y = functional.linear(x, expand(weight, x.dtype, expert, rows)).float()
    return y if weight.bias is None else y + y.new_tensor(weight.bias[expert, rows])


def _run_expert(
    weights: dict[str, Weight],
    options: dict[str, Any],
    expert: int,
    x: torch.Tensor,
    shares: torch.Tensor,
) -> torch.Tensor:
    on_input = options.get("weights_on_input", False)
    inputs = (x * shares[:, None]).to(x.dtype) if on_input else x
    gate = _project(weights["gate"], inputs, expert) if "gate" in weights else None
    hidden = _activate(gate, _project(weights["up"], inputs, expert), options)
    y = _project(weights["down"], hidden.to(x.dtype), expert)
    return (y if on_input else y * shares[:, None]) * options.get("routed_scale", 1)


def _through_expert(
    weights: dict[str, Weight],
    options: dict[str, Any],
    expert: int,
    x: torch.Tensor,
    shares: torch.Tensor,
    grad: torch.Tensor,
) -> Any:
    inputs = x.detach().requires_grad_(), shares.detach().float().requires_grad_()
    with torch.enable_grad():
        y = _run_expert(weights, options, expert, *inputs)
    return torch.autograd.grad(y, inputs, grad.float())


def _slices(weight: Weight) -> list[slice]:
    rows, columns = weight.shape
    step = max(_MOST_EXPANDED // columns, 1)
    return [slice(first, first + step) for first in range(0, rows, step)]


class ThroughLinear(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], layer: layers.Linear, x: torch.Tensor) -> Any:
        ctx.layer = layer
        if layer._storage.info.activates:
            ctx.save_for_backward(x)
        return run(x)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        layer, parts = ctx.layer, ctx.layer.unpack()
        total = grad.new_zeros(*grad.shape[:-1], layer.inputs, dtype=torch.float32)
        if layer._storage.info.activates:
            x, options = ctx.saved_tensors[0].detach().requires_grad_(), layer._options()
            for rows in _slices(parts[0]):
                with torch.enable_grad():
                    projected = [_project(part, x, rows=rows) for part in parts]
                    y = _activate(projected[0], projected[-1], options)
                total += torch.autograd.grad(y, x, grad[..., rows].float())[0]
        else:
            widths = [part.shape[0] for part in parts]
            for part, own in zip(parts, grad.split(widths, -1), strict=True):
                for rows in _slices(part):
                    total += own[..., rows] @ expand(part, grad.dtype, rows=rows)
        return None, None, total.to(grad.dtype)


class ThroughMoE(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], layer: layers.MoE, *inputs: Any) -> Any:
        ctx.layer = layer
        ctx.save_for_backward(*inputs)
        return run(*inputs)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        layer, (*given, shared_weights) = ctx.layer, ctx.saved_tensors
        weights, options = layer.unpack(), layer._options()
        x, ids, shares, grad = (own.detach().reshape(-1, own.shape[-1]) for own in (*given, grad))
        if table := options["expert_map"]:
            known = (ids >= 0) & (ids < len(table))
            ids = ids.new_tensor(table)[ids.where(known, 0)].where(known, -1)
        to_x, to_shares = (torch.zeros_like(own, dtype=torch.float32) for own in (x, shares))
        for expert in ids[(ids >= 0) & (ids < layer.experts)].unique().tolist():
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            own_x, to_shares[tokens, slots] = _through_expert(
                weights, options, expert, x[tokens], shares[tokens, slots], grad[tokens]
            )
            to_x.index_add_(0, tokens, own_x.float())
        to_shared = None
        if "shared" in weights:
            plain = options | {"weights_on_input": False, "routed_scale": 1}
            factors = x.new_ones(len(x)) if shared_weights is None else shared_weights.reshape(-1)
            own_x, to_factors = _through_expert(weights["shared"], plain, 0, x, factors, grad)
            to_x += own_x
            to_shared = None if shared_weights is None else to_factors.view_as(shared_weights)
        return None, None, to_x.view_as(given[0]), None, to_shares.view_as(given[2]), to_shared
