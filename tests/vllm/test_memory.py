"""What becomes of the memory that weights are loaded and packed into."""

from itertools import pairwise

import anyfp4
import cases
import engine
import torch
from anyfp4._vllm import loading, memory
from torch.multiprocessing.reductions import StorageWeakRef

LOADED = []


def weight(*shape):
    *rows, columns = shape
    codes = torch.randint(256, (*rows, columns // 2), dtype=torch.uint8)
    scales = torch.randint(120, 124, (*rows, columns // 32), dtype=torch.uint8)
    return anyfp4.Weight("mxfp4", codes, scales)


def test_neighbours_share_a_slab_without_gaps(monkeypatch):
    torch.manual_seed(0)
    linear, dropped = (anyfp4.Linear(weight(50, 160), device="cpu") for _ in range(2))
    moe = anyfp4.MoE(weight(3, 96, 160), weight(3, 96, 160), weight(3, 160, 96), device="cpu")
    x, routing = torch.randn(5, 160), anyfp4.route(torch.randn(5, 3), top_k=2)
    modules = anyfp4.nn.Linear(linear), anyfp4.nn.MoE(moe)
    before = linear(x), moe(x, *routing)
    arrays = [*linear.storage, *moe.storage]
    monkeypatch.setattr(memory, "SLAB_BYTES", sum(own.nbytes for own in arrays))

    addresses = [own.data_ptr() for own in arrays]
    memory.gather(linear)
    memory.gather(dropped)
    assert [own.data_ptr() for own in arrays] == addresses
    del dropped
    memory.gather(moe)

    for array, following in pairwise(arrays):
        distance = following.data_ptr() - array.data_ptr()
        assert distance == -(-array.nbytes // memory.ALIGNMENT) * memory.ALIGNMENT
    assert torch.equal(modules[0](x), before[0])
    assert torch.equal(modules[1](x, *routing), before[1])


def _watch_what_is_loaded():
    def watched(*shapes, **options):
        arrays = memory.arrays_to_load_into(*shapes, **options)
        LOADED.append(StorageWeakRef(arrays[0].untyped_storage()))
        return arrays

    loading.arrays_to_load_into = watched


def _freed(_llm):
    return {own.expired() for own in LOADED}


def test_the_checkpoints_weights_are_freed_once_packed():
    folder = cases.FIXTURES / cases.SPARSE
    assert engine.run(folder, job=_freed, before=_watch_what_is_loaded) == {True}


def test_without_room_for_a_slab_a_layer_stays_where_it_is(monkeypatch):
    def fail(*_):
        raise MemoryError

    layer = anyfp4.Linear(weight(50, 160), device="cpu")
    x, address = torch.randn(5, 160), layer.storage[0].data_ptr()
    before = layer(x)
    monkeypatch.setattr(memory, "SLAB_BYTES", 1)
    monkeypatch.setattr(memory, "empty_bytes", fail)
    memory.gather(layer)
    assert layer.storage[0].data_ptr() == address
    assert torch.equal(layer(x), before)
