"""What becomes of the memory that weights are loaded and packed into."""

from itertools import pairwise
from types import SimpleNamespace

import anyfp4
import cases
import engine
import torch
from anyfp4._vllm import loading, memory
from checkpoints import expect_from_pretrained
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
    memory.gather(linear, "first")
    memory.gather(dropped, "first")
    assert [own.data_ptr() for own in arrays] == addresses
    del dropped
    memory.gather(moe, "first")

    for array, following in pairwise(arrays):
        distance = following.data_ptr() - array.data_ptr()
        assert distance == -(-array.nbytes // memory.ALIGNMENT) * memory.ALIGNMENT
    assert torch.equal(modules[0](x), before[0])
    assert torch.equal(modules[1](x, *routing), before[1])


def test_another_engines_layers_stay_where_its_graphs_have_them(monkeypatch):
    running, *new = (anyfp4.Linear(weight(50, 160), device="cpu") for _ in range(3))
    monkeypatch.setattr(memory, "SLAB_BYTES", 2 * sum(own.nbytes for own in running.storage))
    monkeypatch.setattr(memory, "ALIGNMENT", 64)
    addresses = [own.storage[0].data_ptr() for own in (running, *new)]
    memory.gather(running, "running")
    for layer in new:
        memory.gather(layer, "new")
    stayed = [own.storage[0].data_ptr() in addresses for own in (running, *new)]
    assert stayed == [True, False, False]


def test_an_offloaded_array_leaves_nothing_behind():
    options = SimpleNamespace(offloads=True, pooled=False)
    codes, scales = memory.arrays_to_load_into((4, 16), (4, 2), options=options)
    assert [own.untyped_storage().nbytes() for own in (codes, scales)] == [64, 8]


def _with_small_slabs():
    memory.SLAB_BYTES = 1 << 15

    def watched(*shapes, **options):
        arrays = memory.arrays_to_load_into(*shapes, **options)
        LOADED.append(StorageWeakRef(arrays[0].untyped_storage()))
        return arrays

    loading.arrays_to_load_into = watched


def _after_loading(llm):
    first, second, *_ = engine.our_layers(llm).values()
    end = first.storage[-1].data_ptr() + first.storage[-1].nbytes
    adjacent = 0 <= second.storage[0].data_ptr() - end < memory.ALIGNMENT
    return engine.log_probabilities(llm)[0], adjacent, {own.expired() for own in LOADED}


def test_an_engine_runs_from_slabs_and_has_freed_the_checkpoints_weights():
    folder = cases.FIXTURES / cases.SPARSE
    rows, adjacent, freed = engine.run(folder, job=_after_loading, before=_with_small_slabs)
    expect_from_pretrained(folder, rows)
    assert (adjacent, freed) == (True, {True})


def test_without_room_for_a_slab_a_layer_stays_where_it_is(monkeypatch):
    def fail(*_):
        raise MemoryError

    layer = anyfp4.Linear(weight(50, 160), device="cpu")
    x, address = torch.randn(5, 160), layer.storage[0].data_ptr()
    before = layer(x)
    monkeypatch.setattr(memory, "SLAB_BYTES", 1)
    monkeypatch.setattr(memory, "empty_bytes", fail)
    memory.gather(layer, "short")
    assert layer.storage[0].data_ptr() == address
    assert torch.equal(layer(x), before)
