"""The torch ops and modules."""

import copy
import gc
import io
import pickle

import anyfp4
import anyfp4.nn
import pytest
import torch
from conftest import FIXTURES
from torch.fx.experimental.proxy_tensor import make_fx

SPARSE = FIXTURES / "qwen3moe-modelopt-nvfp4"


def random_weight(device, *shape):
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8, device=device)
    scales = torch.full((*shape[:-1], shape[-1] // 16), 0x38, dtype=torch.uint8, device=device)
    return anyfp4.Weight("nvfp4", codes, scales, torch.tensor(0.03, device=device))


class Block(torch.nn.Module):
    """As the vLLM plugin has them: packed from tensors on the device, with an expert map."""

    def __init__(self, device):
        super().__init__()
        gate, up, down = (random_weight(device, 2, 96, 96) for _ in range(3))
        table = torch.tensor([-1, 1, -1, 0], dtype=torch.int32, device=device)
        self.experts = anyfp4.nn.MoE(anyfp4.MoE(gate, up, down, device=device, expert_map=table))
        self.linear = anyfp4.nn.Linear(anyfp4.Linear(random_weight(device, 64, 96), device=device))

    def forward(self, x, ids, weights):
        return 2 * self.linear(self.experts(-x, ids, weights))

    def expected(self, x, ids, weights):
        out = 2 * self.linear.layer(self.experts.layer(-x, ids, weights))
        assert out[0].any() and not out[1:][-1:].any()
        return out

    def batch(self, tokens):
        """With several tokens, the last is an engine's padding."""
        device = self.linear.layer.device
        x = torch.randn(tokens, self.linear.in_features, dtype=torch.bfloat16, device=device)
        ids = torch.randint(-1, 4, (tokens, 2), device=device)
        ids[0, 0] = 3
        x[1:][-1:], ids[1:][-1:] = torch.nan, -1
        return x, ids, torch.rand(tokens, 2, device=device) + 0.1


def test_the_ops_agree_with_their_fakes(device):
    block = Block(device)
    x, ids, weights = (own[:-1] for own in block.batch(6))
    torch.library.opcheck(torch.ops.anyfp4.moe, (x, ids, weights, block.experts.handle))
    packed = block.experts._storage(), block.experts._form, block.experts.expert_map
    torch.library.opcheck(torch.ops.anyfp4.packed_moe, (x, ids, weights, *packed))
    packed = block.linear._storage(), block.linear._form, block.linear.out_features
    for own in (x, x[None], x.T.contiguous().T, x[:0]):
        torch.library.opcheck(torch.ops.anyfp4.packed_linear, (own, *packed))
        torch.library.opcheck(
            torch.ops.anyfp4.linear, (own, block.linear.handle, block.linear.out_features)
        )


def test_one_compiled_graph_serves_every_batch(device):
    block = Block(device)
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for index, tokens in enumerate((5, 3, 300)):
        with torch.compiler.set_stance("fail_on_recompile" if index > 0 else "default"):
            batch = block.batch(tokens)
            assert torch.equal(compiled(*batch), block.expected(*batch))


@pytest.mark.parametrize("tokens", [1, 100])
def test_a_cuda_graph_replays_with_new_inputs(gpu, tokens):
    block = Block(gpu)
    inputs = block.batch(tokens)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = block(*inputs)
    for _ in range(2):
        for held, new in zip(inputs, block.batch(tokens), strict=True):
            held.copy_(new)
        graph.replay()
        assert torch.equal(out, block.expected(*inputs))


def test_a_whole_model_has_no_graph_break(device):
    model = anyfp4.from_pretrained(SPARSE, device, "a16")
    tokens = torch.arange(9, device=device)[None]
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(tokens).logits, model(tokens).logits)


def test_a_module_owns_its_layer():
    block = Block("cpu")
    batch, handle = block.batch(2), block.linear.handle
    expected, duplicate = block(*batch), copy.deepcopy(block)
    del block
    assert torch.equal(duplicate(*batch), expected)
    del duplicate
    gc.collect()
    with pytest.raises(ValueError, match="has been deleted"):
        torch.ops.anyfp4.linear(batch[0], handle, 1)


def test_layers_of_one_shape_share_a_graph(device):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph.code)
        return graph

    first, second = Block(device), Block(device)
    batch = first.batch(5)
    for block in (first, second):
        torch.compiler.reset()
        assert torch.equal(torch.compile(block, backend=backend)(*batch), block.expected(*batch))
    assert len(graphs) == 2 and graphs[0] == graphs[1]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(torch.compile(first, backend=backend)(*batch), first.expected(*batch))


def test_a_copy_has_its_own_weights(device):
    block = Block(device)
    batch = block.batch(3)
    expected = block(*batch)
    copies = copy.deepcopy(block), pickle.loads(pickle.dumps(block))
    block.load_state_dict(Block(device).state_dict())
    assert not torch.equal(block(*batch), expected)
    for duplicate in copies:
        assert torch.equal(duplicate(*batch), expected)


def test_a_state_dict_holds_the_unpacked_weights(device):
    weight = random_weight(device, 40, 96)
    weight.high_nibble_first = True
    state = anyfp4.nn.Linear(anyfp4.Linear(weight, device=device)).state_dict()
    assert list(state) == ["parts.0.codes", "parts.0.nvfp4_scales", "parts.0.global_scale"]
    assert torch.equal(state["parts.0.codes"], (weight.codes << 4 | weight.codes >> 4).cpu())
    assert torch.equal(state["parts.0.nvfp4_scales"], weight.scales.cpu())
    assert state["parts.0.global_scale"] == torch.tensor(0.03)


def test_a_state_dict_loads_in_place(device, tmp_path):
    from safetensors.torch import load_file, save_file

    source, block = Block(device), Block(device)
    batch, addresses = block.batch(3), [own.data_ptr() for own in block.buffers()]
    save_file(source.state_dict(), tmp_path / "state")
    block.load_state_dict(load_file(tmp_path / "state"))
    assert torch.equal(block(*batch), source(*batch))
    assert [own.data_ptr() for own in block.buffers()] == addresses


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda own: own.pop("experts.up.codes"), "Missing key.*experts.up.codes"),
        (lambda own: own.update({"linear.parts.0.bias": torch.ones(64)}), "Unexpected key"),
        (lambda own: own["linear.parts.0.codes"].resize_(64, 32), r"linear: .* is \[64, 32\]"),
        (lambda own: own["experts.down.nvfp4_scales"].fill_(0x7F), "experts: .*NaN"),
    ],
)
def test_a_bad_state_dict_is_refused(change, cause):
    block = Block("cpu")
    batch, state = block.batch(3), block.state_dict()
    expected = block(*batch)
    change(state)
    with pytest.raises(RuntimeError, match=cause):
        block.load_state_dict(state)
    assert torch.equal(block(*batch), expected)


def test_a_module_moves_between_devices(gpu):
    block = Block("cpu")
    batch = block.batch(3)
    on_gpu = [own.to(gpu) for own in batch]
    expected, native = block(*batch), Block(gpu)
    native.load_state_dict(block.state_dict())
    assert torch.equal(block.to(gpu)(*on_gpu), native(*on_gpu))
    assert all(own.is_cuda for own in block.buffers())

    torch.save(block, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    assert torch.equal(loaded(*batch), expected)
    held, allocated = sum(own.nbytes for own in block.buffers()), torch.cuda.memory_allocated()
    assert torch.equal(block.cpu()(*batch), expected)
    assert torch.cuda.memory_allocated() <= allocated - held


def test_casts_leave_the_weights_alone(device):
    block = Block(device)
    batch = block.batch(3)
    expected = block(*batch)
    assert torch.equal(block.half().type(torch.float64).to(device)(*batch), expected)
    assert torch.equal(block.share_memory()(*batch), expected)
    assert block.to("meta")(*(own.to("meta") for own in batch)).shape == expected.shape
    with pytest.raises(ValueError, match="no weights"):
        block.linear.layer.unpack()


def test_a_module_follows_its_buffers(device):
    block, other = Block(device), Block(device)
    batch = block.batch(3)
    buffers = {name: own.clone() for name, own in other.named_buffers()}
    assert torch.equal(torch.func.functional_call(block, buffers, batch), other(*batch))
    for name, own in block.named_buffers():
        own.data = buffers[name]
    assert torch.equal(block(*batch), other(*batch))
    assert torch.equal(block.expected(*batch), other(*batch))


def test_a_whole_model_is_copied_saved_and_moved(device):
    model = anyfp4.from_pretrained(SPARSE, "cpu", dtype=torch.bfloat16)
    tokens = torch.arange(9, device=device)[None]
    expected = anyfp4.from_pretrained(SPARSE, device, dtype=torch.bfloat16)(tokens).logits
    model.load_state_dict(model.state_dict())
    for own in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert torch.equal(own.to(device)(tokens).logits, expected)


@pytest.mark.filterwarnings("ignore")
def test_tracers_see_the_ops_that_an_eager_call_skips():
    block = Block("cpu")
    first, second = block.batch(3), block.batch(3)
    for traced in (make_fx(block)(*first), torch.jit.trace(block, first, check_trace=False)):
        assert torch.equal(traced(*second), block.expected(*second))
    other = Block("cpu")
    swapped = torch.func.functional_call(block, dict(other.named_buffers()), second)
    assert torch.equal(swapped, other.expected(*second))
