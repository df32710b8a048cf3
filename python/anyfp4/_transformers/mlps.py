"""transformers runs an MLP's first half in four kernels. One of our layers does it in one."""

import copy
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from .. import layers
from .modules import Linear

PARTS = {"gate_proj", "up_proj", "act_fn", "down_proj"}
ACTIVATIONS: dict[str, Any] = {
    "swiglu": functional.silu,
    "geglu": partial(functional.gelu, approximate="tanh"),
}


def fuse_mlps(model: Any) -> None:
    """For a model that is only to be run: the gate and up layers are gone afterwards."""
    for mlp in [own for own in model.modules() if own._modules.keys() == PARTS]:
        if isinstance(mlp.gate_proj, Linear) and isinstance(mlp.up_proj, Linear):
            _fuse(mlp)


def _fuse(mlp: Any) -> None:
    gate, up = mlp.gate_proj.layer, mlp.up_proj.layer
    activation = _activation_of(mlp)
    if activation is None or (gate.precision, gate.device) != (up.precision, up.device):
        return
    try:
        both = layers.Linear(
            gate.unpack() + up.unpack(), gate.precision, gate.device, activation=activation
        )
    except ValueError:  # They differ in format, or in the scales of their input.
        return
    mlp.gate_up_proj = Linear(both, mlp.gate_proj.weight.dtype)
    del mlp.gate_proj, mlp.up_proj
    mlp.forward = lambda x: mlp.down_proj(mlp.gate_up_proj(x))


def _activation_of(mlp: Any) -> str | None:
    """Some models clamp or scale between the layers, so the MLP's own code is tried on stand-ins,
    with values from tiny to beyond any limit."""
    gate = torch.linspace(-12, 12, 96, dtype=torch.float64).sinh()[None, None]
    trial = copy.copy(mlp)
    trial._modules = mlp._modules | {
        "gate_proj": lambda x: x,
        "up_proj": lambda x: x.roll(7),
        "down_proj": lambda x: x + 1,
    }
    try:
        theirs = trial.forward(gate)
    except Exception:  # A model's code can fail in any way on them, and is then left alone.
        return None
    for name, activate in ACTIVATIONS.items():
        ours = activate(gate) * gate.roll(7) + 1
        if torch.is_tensor(theirs) and theirs.shape == ours.shape and theirs.allclose(ours, 1e-9):
            return name
    return None
