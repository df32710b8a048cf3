"""Moves a shared expert into the launches of the routed ones.

vLLM adds its output to theirs on each rank, and only then sums over ranks. So wherever both read
the same tokens, a rank's share of it can join that rank's experts.
"""

from typing import Any

import torch

from .. import _state, nn
from ..weight import Weight
from . import mlps
from .options import gathers_tokens


class SharedExpert:
    """An MLP of our layers, which vLLM's `runner` runs beside its routed experts."""

    def __init__(self, runner: Any, first: Any, down: Any) -> None:
        self._runner, self._first, self._down = runner, first, down
        *gate, up = first.anyfp4.layer.unpack()
        (last,) = down.anyfp4.layer.unpack()
        self.weights: dict[str, Weight] = {"up": up, "down": last}
        if gate:
            self.weights = {"gate": gate[0]} | self.weights
        self.routed_scale: float = runner.routed_scaling_factor

    @classmethod
    def beside(cls, runner: Any, options: dict[str, Any], down: Weight) -> "SharedExpert | None":
        """If it can join experts with these options of `MoE`, and this down projection."""
        if not _adds_it_plainly(runner):
            return None
        found = mlps.parts_of(runner.shared_experts._layer)
        if found is None:
            return None
        *linears, activation = found
        constants = (options.get(name) for name in ("alpha", "limit", "beta", "linear_beta"))
        if activation != options["activation"] or any(own is not None for own in constants):
            return None
        if not all(_is_plain(own, options["precision"]) for own in linears):
            return None
        # It is cut into pieces of an expert's width, and a short one would cost as much as any.
        if linears[1].anyfp4.in_features % down.shape[-1] != 0:
            return None
        expert = cls(runner, *linears)
        return expert if all(_suits(own, down) for own in expert.weights.values()) else None

    def leave_to(self, experts: nn.MoE) -> None:
        """They have been made with its `weights` and its `routed_scale`."""
        names = list(self.weights)
        self._first.anyfp4 = _Moved(experts, names[:-1])
        self._down.anyfp4 = _Moved(experts, names[-1:])
        # This hides it from the runner, but a sharded state keeps the names of its weights.
        vars(self._runner)["_shared_experts"] = None
        self._runner._forward_entry = self._runner._select_forward()
        self._runner.routed_scaling_factor = 1.0


def _adds_it_plainly(runner: Any) -> bool:
    """A subclass might not, so it is known by name."""
    if type(runner).__name__ != "MoERunner" or runner.shared_experts is None:
        return False
    if runner.routed_input_transform is not None or runner.routed_output_transform is not None:
        return False
    config = runner.moe_config
    if gathers_tokens(config):
        return False
    # In FP16 it divides the shared expert's output instead, and the model makes up for that.
    return bool(runner.routed_scaling_factor == 1 or config.in_dtype != torch.float16)


def _is_plain(linear: Any, precision: str) -> bool:
    module = getattr(linear, "anyfp4", None)
    if not isinstance(module, nn.Linear) or module.layer.precision != precision:
        return False
    sums_over_ranks = getattr(linear, "reduce_results", False) or getattr(
        linear, "gather_output", False
    )
    return bool(linear.quant_method.is_plain and not (sums_over_ranks and linear.tp_size > 1))


def _suits(weight: Weight, routed: Weight) -> bool:
    alike = (weight.format, weight.block) == (routed.format, routed.block)
    return alike and weight.pre_quant_scale is None


class _Moved(torch.nn.Module):  # type: ignore[misc]
    """Takes a linear layer's place, and saves the weights that the experts now hold."""

    def __init__(self, experts: nn.MoE, names: list[str]) -> None:
        super().__init__()
        self.__dict__["_experts"] = experts  # not as a child, which would be saved again
        self._prefixes = tuple(f"shared.{name}." for name in names)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        raise RuntimeError("anyfp4 runs this shared expert with the routed ones, and not by itself")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep: bool) -> None:
        for key, values in _state.tensors_of(self._experts.layer).items():
            if key.startswith(self._prefixes):
                destination[prefix + key] = values
