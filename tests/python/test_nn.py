"""The torch ops and modules."""

import copy
import gc

import anyfp4
import anyfp4.nn
import pytest
import torch
from conftest import FIXTURES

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
    for own in (x, x[None], x.T.contiguous().T, x[:0]):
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


def test_a_gradient_is_refused_rather_than_dropped():
    block = Block("cpu")
    x = block.batch(1)[0].requires_grad_()
    with pytest.raises(ValueError, match="no gradient"):
        block.linear(x)
    with torch.no_grad():
        assert torch.equal(block.linear(x), block.linear.layer(x))
