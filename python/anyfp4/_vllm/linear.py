"""vLLM's linear layers on our kernels."""

from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase

from .. import layers, nn
from .._engines import STRAY_BIAS, whole_blocks_around
from . import mlps
from .loading import Scheme, Stored
from .options import options_for
from .packing import Packing


def _parts_of(shard: str | int | tuple[int, ...] | None) -> Any:
    """None stands for a tensor that the checkpoint stores fused."""
    if shard is None:
        return slice(None)
    if isinstance(shard, str):
        return "qkv".index(shard)
    return shard if isinstance(shard, int) else list(shard)


class Fp4LinearMethod(LinearMethodBase):  # type: ignore[misc]
    """vLLM splits the rows among ranks, and we split the columns.

    Where a rank's columns start or end inside a scale block, it takes the whole block, and pads
    its input with zeros for the columns that are its neighbour's.
    """

    def __init__(self, scheme: Scheme, layer: Any, prefix: str, biased: bool) -> None:
        self._biased = biased  # in the checkpoint
        self._stored = Stored(scheme, layer, prefix, options_for("linear", prefix))
        self._packing = Packing(self._stored)
        self._bias: torch.Tensor | None = None

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        *_: object,
        **options: Any,
    ) -> None:
        stored, block = self._stored, self._stored.scheme.block
        if input_size % block != 0:
            raise stored.error(f"it is declared FP4, but has {input_size} inputs")
        split = input_size_per_partition != input_size
        start = layer.tp_rank * input_size_per_partition if split else 0
        columns, self._padding = whole_blocks_around(start, start + input_size_per_partition, block)
        first, last = columns.start, columns.stop
        self._rows = [slice(*own) for own in pairwise([0, *accumulate(output_partition_sizes)])]

        def own_columns(parameter: Any, tensor: torch.Tensor) -> torch.Tensor:
            step = (last - first) // parameter.shape[-1]
            if tensor.shape[-1] * step != input_size:
                raise stored.error(
                    f"a tensor of {list(tensor.shape)} isn't for {input_size} inputs"
                )
            return tensor[..., first // step : last // step]

        def load_matrix(parameter: Any, tensor: torch.Tensor, *shard: Any, **named: Any) -> None:
            options["weight_loader"](parameter, own_columns(parameter, tensor), *shard, **named)

        def load_scale(parameter: Any, tensor: torch.Tensor, shard_id: Any = None) -> None:
            values = own_columns(parameter, tensor) if parameter.ndim == 2 else tensor.reshape(())
            parameter.data[_parts_of(shard_id)] = values.to(parameter)

        stored.add_matrix((sum(output_partition_sizes), last - first), load_matrix)
        stored.add_scales((len(self._rows),), last - first, load_scale)
        self._packing.expect_settings(layer)

    def expect_bias(self, layer: Any) -> None:
        """vLLM leaves a bias that the checkpoint lacks as it was allocated."""
        self._bias = getattr(layer, "bias", None)
        if self._bias is not None:
            self._bias.data.fill_(torch.nan)
        elif self._biased:
            raise self._stored.error(STRAY_BIAS)

    @property
    def is_plain(self) -> bool:
        """Whether its weights, on the GPU, are all that there is to the layer."""
        stored = self._stored
        extras = self._bias is not None or stored.options.adapted or any(self._padding)
        return not (extras or stored.is_offloaded())

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._bias is not None and self._bias.isnan().any():
            raise self._stored.error("its bias is missing or NaN")
        # A bias, or an adapter's output, is added after our layer and before the activation.
        plain = getattr(layer, "bias", None) is None and not self._stored.options.adapted
        activation = mlps.take_activation(layer) if plain and len(self._rows) == 2 else None
        self._packing.pack(layer, partial(self._make, activation=activation))

    def _make(self, precision: str, **options: Any) -> nn.Linear:
        # Latent attention reads this weight by multiplying the identity, which must not be rounded.
        if self._stored.prefix.endswith("kv_b_proj"):
            precision = "a16"
        parts = [self._stored.weight(rows, part) for part, rows in enumerate(self._rows)]
        return nn.Linear(layers.Linear(parts, precision, **options))

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if any(self._padding):
            x = torch.nn.functional.pad(x, self._padding)
        y = layer.anyfp4(x)
        return y if bias is None else y + bias
