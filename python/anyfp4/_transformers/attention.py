"""Under a static cache's mask, transformers copies all keys and values for each head that shares
them, in every layer of every step. Here such heads stand in for the tokens of one head instead."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# Options that SDPA is known not to need. With any other, transformers' own function runs.
UNUSED = {"dropout", "is_causal", "position_ids", "sliding_window", "use_cache"}
# torch pads a mask for each call unless its rows are a multiple of this apart.
MASK_ALIGNMENT = 16


@contextmanager
def shared_heads() -> Iterator[None]:
    ALL_ATTENTION_FUNCTIONS["sdpa"] = _Attention(ALL_ATTENTION_FUNCTIONS["sdpa"])
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]


class _Attention:
    def __init__(self, plain: Callable[..., Any]) -> None:
        self._plain = plain
        self._source: tuple[torch.Tensor | None, object] = None, None
        self._bias = torch.empty(0)

    def __call__(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        *rest: Any,
        **options: Any,
    ) -> Any:
        batch, heads, tokens, width = query.shape
        mask, asked = attention_mask, {name for name, own in options.items() if _is_set(own)}
        is_plain_step = (
            tokens == 1
            and mask is not None
            and (mask.dtype, mask.shape[1:]) == (torch.bool, (1, 1, key.shape[2]))
            and asked <= {"scaling", *UNUSED}
            and not (rest or module.training)
        )
        if not is_plain_step:
            return self._plain(module, query, key, value, mask, *rest, **options)
        out = torch.nn.functional.scaled_dot_product_attention(
            query.reshape(batch, key.shape[1], -1, width),
            key,
            value,
            self._bias_of(mask, query.dtype),
            scale=options.get("scaling"),
        )
        return out.reshape(batch, 1, heads, -1), None

    def _bias_of(self, mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A step's layers share their mask."""
        state = mask._version, dtype
        if mask is not self._source[0] or state != self._source[1]:
            *rows, length = mask.shape
            shape = *rows, length + -length % MASK_ALIGNMENT
            bias = mask.new_full(shape, -torch.inf, dtype=dtype)[..., :length]
            self._source, self._bias = (mask, state), bias.masked_fill_(mask, 0)
        return self._bias


def _is_set(option: object) -> bool:
    return option is not None and option is not False
