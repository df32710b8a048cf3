"""Finds out what a model's MLP does, and moves its activation into its gate and up projection.

vLLM has no hook for that, so the MLP's own activation is replaced by an identity. Only gated ones
are taken: code that applied one a second time would halve the width again, and fail at once.
"""

import operator
from itertools import pairwise
from typing import Any

import torch
from torch import fx
from vllm.model_executor.layers.activation import GeluAndMul, ReLUSquaredActivation, SiluAndMul

from .parents import parent_of


def take_activation(layer: Any) -> str | None:
    """Its name, if the layer's output went nowhere else. The layer must then apply it."""
    mlp = parent_of(layer)
    name = _name_of(getattr(mlp, "act_fn", None))
    if name is None or not _goes_straight_to_activation(mlp):
        return None
    mlp.act_fn = _Taken(name)
    return name


def parts_of(mlp: Any) -> tuple[Any, Any, str] | None:
    """Its two layers and the name of its activation, if it does nothing else."""
    activation = getattr(mlp, "act_fn", None)
    if type(activation) is _Taken:
        first, name = "gate_up_proj", activation.name
    elif type(activation) is ReLUSquaredActivation:
        first, name = "up_proj", "relu2"
    else:
        return None
    # Each of vLLM's layers returns its bias beside its output.
    unpack = operator.getitem, (0,)
    wanted = [(first, ()), unpack, ("act_fn", ()), ("down_proj", ()), unpack, ("output", ())]
    nodes = _used_nodes(mlp)
    if [(node.target, node.args[1:]) for node in nodes[1:]] != wanted:
        return None
    if any(node.args[0] is not before or node.kwargs for before, node in pairwise(nodes)):
        return None
    return getattr(mlp, first), mlp.down_proj, name


class _Taken(torch.nn.Identity):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name


def _name_of(activation: Any) -> str | None:
    if type(activation) is GeluAndMul and activation.approximate == "tanh":
        return "geglu"
    return "swiglu" if type(activation) is SiluAndMul else None


class _OwnCode(fx.Tracer):  # type: ignore[misc]
    def is_leaf_module(self, *_: object) -> bool:
        return True


def _used_nodes(mlp: Any) -> list[Any]:
    """Of a trace, but for the parts of a tuple that nothing takes."""
    try:
        nodes = _OwnCode().trace(mlp).nodes
    except Exception:  # A model's code can fail in any way on a symbol, and is then left alone.
        return []
    return [node for node in nodes if node.users or node.target is not operator.getitem]


def _goes_straight_to_activation(mlp: Any) -> bool:
    """Some models scale the gate in between, or have another path for a few tokens."""
    nodes = _used_nodes(mlp)
    first, activation = (
        [node for node in nodes if node.op == "call_module" and node.target == name]
        for name in ("gate_up_proj", "act_fn")
    )
    if len(first) != 1 or len(activation) != 1:
        return False
    # vLLM's layers return their bias beside their output.
    used = [node for node in first[0].users if node in nodes]
    return [(node.target, node.args[1:]) for node in used] == [(operator.getitem, (0,))] and [
        *used[0].users
    ] == activation
