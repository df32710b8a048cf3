"""Keeps torch's allocator from holding more than the packed weights. The rest is the KV cache's."""

import math
import weakref
from collections import defaultdict
from itertools import accumulate

import torch
from vllm.distributed.device_communicators.cuda_wrapper import CudaRTLibrary

from .._layer import Layer
from .._storage import empty_bytes
from .options import Options

# A slab loses less than 2 MiB, and making one takes twice its size for a moment.
SLAB_BYTES = 1 << 30
ALIGNMENT = 512  # as torch's own

# By engine, since another's CUDA graphs may already hold its layers' addresses.
_scattered: defaultdict[str, list[weakref.ref[Layer]]] = defaultdict(list)


def gather(layer: Layer, engine: str) -> None:
    """Moves its storage into one allocation with that of its neighbours, once they fill a slab.

    torch rounds a large array up to 2 MiB, and fits smaller ones into segments of 20 MiB. That
    suits a checkpoint's tensors, but not packed weights, which are a little larger.
    """
    _scattered[engine].append(weakref.ref(layer))
    layers = [own for ref in _scattered[engine] if (own := ref()) and own.device == layer.device]
    arrays = [array for own in layers for array in own.storage]
    *starts, end = accumulate((own.nbytes + -own.nbytes % ALIGNMENT for own in arrays), initial=0)
    if end < SLAB_BYTES:
        return
    del _scattered[engine]
    try:
        slab = empty_bytes(layer.device, end).untyped_storage()
    except MemoryError:
        return  # They work where they are.
    for array, start in zip(arrays, starts, strict=True):
        # A slice of a storage keeps the slab alive, but to torch.compile it aliases nothing.
        piece = slab[start : start + array.nbytes]
        array.set_(array.new_empty(0).set_(piece).view_as(array).copy_(array))
    for own in layers:
        own.refresh()


class _FromTheDriver:
    def __init__(self, size: int) -> None:
        runtime = CudaRTLibrary()
        pointer = runtime.cudaMalloc(size)
        weakref.finalize(self, runtime.cudaFree, pointer).atexit = False
        array = {"shape": (size,), "typestr": "|u1", "data": (pointer.value, False), "version": 2}
        self.__cuda_array_interface__ = array


def _bytes_to_load_into(size: int, options: Options) -> torch.Tensor:
    """Sleep mode's pool gives nothing back until the model has loaded, and packed weights don't fit
    where the checkpoint's lay. If these were in it, a model would need twice its size."""
    if options.pooled and torch.get_default_device().type == "cuda" and size > 0:
        return torch.as_tensor(_FromTheDriver(size))
    return torch.empty(size, dtype=torch.uint8)


def arrays_to_load_into(*shapes: tuple[int, ...], options: Options) -> list[torch.Tensor]:
    """They are one allocation, since a small one would share its segment with tensors that stay.
    But vLLM may offload only one of them, and must get its memory for that."""
    sizes = [math.prod(shape) for shape in shapes]
    if options.offloads:
        arrays = [_bytes_to_load_into(size, options) for size in sizes]
    else:
        arrays = _bytes_to_load_into(sum(sizes), options).split(sizes)
    return [own.view(shape) for own, shape in zip(arrays, shapes, strict=True)]
