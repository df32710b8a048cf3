"""A rank's layers, packed from a `Source` once the engine has loaded the rest of the model."""

from typing import Any

import torch

from . import _engines, layers, nn
from ._source import Source

ALL = slice(None)


class LinearShard(nn.Linear):
    """The rows that `tags` name, and the `columns` of `inputs`. Its bias stays the engine's."""

    def __init__(
        self,
        source: Source,
        module: str,
        tags: torch.Tensor,
        columns: slice,
        inputs: int,
        has_bias: bool,
        precision: str | None,
    ) -> None:
        checkpoint, runs = source.checkpoint, source.rows_of(module, tags)
        if not has_bias and any(name in source.biased for name, _ in runs):
            raise source.error(module, _engines.STRAY_BIAS)
        described = [checkpoint.layers[name] for name, _ in runs]
        if other := {own["inputs"] for own in described} - {inputs}:
            raise source.error(module, f"it has {min(other)} inputs, but the engine gives {inputs}")
        block = described[0]["block"]
        blocks, padding = _engines.whole_blocks_around(columns.start, columns.stop, block)
        parts = [
            _engines.part_of(checkpoint.weight(name), rows, blocks, with_bias=False)
            for name, rows in runs
        ]
        declared = _engines.most_bits(own["precision"] for own in described)
        super().__init__(layers.Linear(parts, precision or declared, str(tags.device)))
        self._padding = padding

    def forward(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if any(self._padding):
            x = torch.nn.functional.pad(x, self._padding)
        y = super().forward(x)
        return y if bias is None else y + bias


def experts_shard(
    source: Source,
    layer: str,
    experts: range,
    ranks: int,
    rank: int,
    precision: str | None,
    **options: Any,
) -> nn.MoE | None:
    """Of each of `experts`, this rank's share of the width. None if that is nothing."""
    own, names = source.checkpoint.layers[layer], source.experts[layer]
    share = _engines.share_of_experts(own["intermediate"], own["block"], ranks, rank)
    if share.start == share.stop:
        return None

    def stack(role: str, rows: slice, columns: slice, with_bias: bool) -> Any:
        weights = (source.checkpoint.weight(names[expert, role]) for expert in experts)
        return _engines.stack_of([_engines.part_of(w, rows, columns, with_bias) for w in weights])

    packed = layers.MoE(
        stack("gate", share, ALL, True) if (0, "gate") in names else None,
        stack("up", share, ALL, True),
        stack("down", ALL, share, rank == 0),
        precision=precision or own["precision"],
        atomic_sum=_engines.asks_for_atomic_sum(),
        **_engines.activation_of(own),
        **options,
    )
    return nn.MoE(packed)
