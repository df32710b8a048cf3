"""Decoding from a CUDA graph. Without one, the host takes ten times as long as the GPU does."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import StaticCache, StaticLayer
from transformers.masking_utils import create_masks_for_generate

# A static cache is allocated whole, and each step attends to all of it.
LONGEST_CACHE = 8192
MASK_MAKER = "create_masks_for_generate"
WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def graph_options(model: Any, tokens: int) -> dict[str, Any]:
    """For one `generate` of up to `tokens` in all, with no padding. They are empty if a graph can't
    serve."""
    suits = (
        tokens <= LONGEST_CACHE
        and model._can_compile_fullgraph
        # These are 16-bit experts or convolutions, whose ops may wait for the GPU unseen.
        and all(own.ndim < 3 for own in model.parameters())
        # Other kinds of layer count in Python, which a graph would leave standing still.
        and all(type(own) is StaticLayer for own in StaticCache(model.config, tokens).layers)
    )
    if not suits:
        return {}
    forward: Any = model.forward
    # Other kinds of attention make their masks with the host's help.
    if model.config._attn_implementation == "sdpa" and not hasattr(model, MASK_MAKER):
        forward = _LateMask(forward)
        setattr(model, MASK_MAKER, forward.postpone)
    model.forward = functools.wraps(model.forward)(_Steps(forward, model.device))
    return {"cache_implementation": "static", "disable_compile": True}


class _LateMask:
    """`generate` would make each step's mask outside the graph, while the GPU is idle."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._asked: dict[str, Any] = {}

    def postpone(self, inputs_embeds: torch.Tensor, **asked: Any) -> None:
        """Without padding, a mask depends only on the cache and on that empty tensor's shape."""
        plain = {name: None if torch.is_tensor(own) else own for name, own in asked.items()}
        self._asked = plain | {"inputs_embeds": inputs_embeds}

    def __call__(self, **inputs: Any) -> Any:
        if self._asked:
            inputs["attention_mask"] = create_masks_for_generate(**self._asked)
        return self._forward(**inputs)


def _capture(step: Callable[[], Any], device: torch.device) -> tuple[Callable[[], None], Any]:
    with torch.cuda.device(device), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = step()
    return graph.replay, output


class _Watch(TorchDispatchMode):  # type: ignore[misc]
    """Looks for ops that need the host, which a graph can't hold."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.needs_host = device, False

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        # Attention kernels may leave an unused seed on the host, so other results don't count.
        copied = result if op is torch.ops.aten._to_copy.default else None
        tensors = filter(torch.is_tensor, pytree.tree_leaves((args, kwargs, copied)))
        self.needs_host |= (
            bool(WAITS.intersection(op.tags))
            or any(name in op.name() for name in ("index_put", "lift_fresh"))
            or any(own.device != self.device for own in tensors)
        )
        return result


class _Steps:
    """Of like steps, the first warms up, the second is watched and the third is captured."""

    def __init__(self, forward: Callable[..., Any], device: torch.device) -> None:
        self._forward, self._device = forward, device
        self._form: object = None
        self._seen = 0
        self._can_capture = False
        self._graph: tuple[list[Any], Callable[[], None], Any] | None = None

    def __call__(self, **inputs: Any) -> Any:
        leaves, structure = pytree.tree_flatten(inputs)
        form = (
            structure,
            [(own.shape, own.dtype) if torch.is_tensor(own) else own for own in leaves],
        )
        if form != self._form:
            self._form, self._seen, self._can_capture, self._graph = form, 0, False, None
        self._seen += 1
        if self._seen == 2:
            with _Watch(self._device) as watch:
                output = self._forward(**inputs)
            self._can_capture = not watch.needs_host
            return output
        if not self._can_capture:
            return self._forward(**inputs)

        if self._graph is None:
            held = [own.clone() if torch.is_tensor(own) else own for own in leaves]
            step = functools.partial(self._forward, **pytree.tree_unflatten(held, structure))
            self._graph = held, *_capture(step, self._device)
        held, replay, output = self._graph
        for target, own in zip(held, leaves, strict=True):
            if torch.is_tensor(own):
                target.copy_(own)
        replay()
        return output
