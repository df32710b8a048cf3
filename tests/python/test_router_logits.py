"""A router's GEMM, against FP64."""

import anyfp4
import numpy as np
import pytest
import torch

# Tokens, experts and inputs: real routers, and each edge of a tile and of a warp's turn.
SHAPES = [(1, 128, 2048), (16, 32, 2880), (9, 512, 1024), (130, 256, 7168)]
SHAPES += [(1, 1, 8), (17, 7, 40), (33, 9, 2056), (8, 333, 136)]


def operands(tokens, experts, inputs, dtype, device):
    torch.manual_seed(0)
    shapes = (tokens, inputs), (experts, inputs), (experts,)
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def expect_product(logits, x, weight, bias=None):
    x, weight = x.double(), weight.double()
    bias = torch.zeros_like(weight[:, 0]) if bias is None else bias.double()
    exact = x @ weight.T + bias
    # Products of 16 bits are exact, each addition may truncate, and the result is rounded once.
    summing = (x.shape[-1] + 1) * 2.0**-23 * (x.abs() @ weight.abs().T + bias.abs())
    info = torch.finfo(logits.dtype)
    rounding = info.eps / 2 * (exact.abs() + summing).clamp(min=info.tiny)
    assert logits.shape == exact.shape
    assert ((logits - exact).abs() <= summing + rounding).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_matches_fp64(device, dtype, shape):
    x, weight, bias = operands(*shape, dtype, device)
    rounded = anyfp4.router_logits(x, weight, bias)
    unrounded = anyfp4.router_logits(x, weight, fp32=True)
    assert (rounded.dtype, unrounded.dtype) == (dtype, torch.float32)
    expect_product(rounded, x, weight, bias)
    expect_product(unrounded, x, weight)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_small_integers_are_exact(device, shape):
    """A column that is lost among thousands would hide in the tolerance above."""
    x, weight, bias = (own.sign() for own in operands(*shape, torch.bfloat16, device))
    exact = x.double() @ weight.double().T + bias
    assert torch.equal(anyfp4.router_logits(x, weight, bias, fp32=True), exact.float())


def test_a_token_depends_on_no_other(device):
    x, weight, _ = operands(21, 40, 520, torch.bfloat16, device)
    alone = anyfp4.router_logits(x[18], weight, fp32=True)
    x[:18], x[19:] = torch.nan, torch.inf
    assert torch.equal(anyfp4.router_logits(x, weight, fp32=True)[18], alone)


def test_views_and_batches(device):
    x, weight, bias = operands(12, 20, 72, torch.bfloat16, device)
    for rows in (x[:, :64], x[:, 3:67], x.view(3, 4, 72)[..., 8:], x[:0, :64]):
        for part in (slice(10), slice(0, 20, 2)):
            given = rows, weight[part, 1:65], bias[part]
            expect_product(anyfp4.router_logits(*given), *given)


def test_numpy_in_fp32():
    given = operands(3, 5, 16, torch.float32, "cpu")
    logits = anyfp4.router_logits(*(own.numpy() for own in given))
    assert isinstance(logits, np.ndarray)
    expect_product(torch.from_numpy(logits), *given)


def test_a_graph_replays_with_weights_that_it_has_just_written(gpu):
    x, weight, _ = operands(5, 64, 512, torch.bfloat16, gpu)
    anyfp4.router_logits(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = anyfp4.router_logits(x, weight.neg_())
    for _ in range(3):
        x.normal_()
        graph.replay()
        expect_product(logits, x, weight)


@pytest.mark.parametrize("tokens", [3, 600])
def test_the_op_serves_any_batch(device, tokens):
    from anyfp4 import nn  # noqa: F401

    given = operands(tokens, 64, 32, torch.float16, device)
    torch.library.opcheck(torch.ops.anyfp4.router_logits, given, test_utils="test_faketensor")
    x, weight, bias = (own.sign() for own in given)
    exact = x.double() @ weight.double().T + bias
    assert torch.equal(torch.ops.anyfp4.router_logits(x, weight, bias), exact.half())


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"x": [1.0]}, TypeError, "x must be a torch tensor or a NumPy array"),
        ({"x": torch.zeros(2, 8, dtype=torch.int32)}, TypeError, "x must be bfloat16 or"),
        ({"x": torch.zeros(2, 16)}, ValueError, r"not \[2, 16\] and \[4, 8\]"),
        ({"weight": torch.zeros(4, 8).half()}, TypeError, "weight must be torch.float32, as x"),
        ({"weight": torch.zeros(4, 8, device="meta")}, ValueError, "weight is on meta"),
        ({"weight": torch.zeros(0, 8)}, ValueError, "experts must be 1 to"),
        ({"bias": torch.zeros(5)}, ValueError, r"bias must be \[4\]"),
        ({"x": torch.zeros(2, 12), "weight": torch.zeros(4, 12)}, ValueError, "multiple of 8"),
    ],
)
def test_mistakes_are_named(changes, error, cause):
    with pytest.raises(error, match=cause):
        anyfp4.router_logits(**{"x": torch.zeros(2, 8), "weight": torch.zeros(4, 8)} | changes)
