"""The torch ops and modules."""

import copy
import gc

import anyfp4
import anyfp4.nn
import pytest
import torch
from conftest import FIXTURES

SPARSE = FIXTURES / "qwen3moe-modelopt-nvfp4"


class Block(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        checkpoint = anyfp4.Checkpoint(SPARSE)
        self.experts = anyfp4.nn.MoE(checkpoint.moe("model.layers.0.mlp.experts", "a16", device))
        self.linear = anyfp4.nn.Linear(
            checkpoint.linear("model.layers.0.self_attn.k_proj", "a16", device)
        )

    def forward(self, x, ids, weights):
        return 2 * self.linear(self.experts(-x, ids, weights))

    def expected(self, x, ids, weights):
        return 2 * self.linear.layer(self.experts.layer(-x, ids, weights))

    def batch(self, tokens):
        device = self.linear.layer.device
        x = torch.randn(tokens, self.linear.in_features, dtype=torch.bfloat16, device=device)
        return (
            x,
            torch.randint(-1, 4, (tokens, 2), device=device),
            torch.rand(tokens, 2, device=device),
        )


def test_the_ops_agree_with_their_fakes(device):
    block = Block(device)
    x, ids, weights = block.batch(5)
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
    x = block.batch(2)[0].requires_grad_()
    with pytest.raises(ValueError, match="no gradient"):
        block.linear(x)
    with torch.no_grad():
        assert torch.equal(block.linear(x), block.linear.layer(x))
