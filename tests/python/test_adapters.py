"""What an adapter of an MoE's experts adds before the activation, and reads after it."""

import anyfp4
import pytest
import torch
from test_fusion import expect_close
from test_gradients import ACTIVATIONS, random_weight

HIDDEN, WIDTH, EXPERTS, TOP_K = 64, 48, 3, 2
UNTOUCHED = 77


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def mlp(activation, *leading, **of_down):
    names = ["up"] if activation == "relu2" else ["gate", "up"]
    made = {name: random_weight("nvfp4", *leading, WIDTH, HIDDEN) for name in names}
    made["down"] = random_weight("nvfp4", *leading, HIDDEN, WIDTH, **of_down)
    *first, down = (own[1] for own in made.values())

    def run(x, addend, expert=...):
        parts = (torch.cat([own(x, expert) for own in first], -1) + addend).chunk(len(first), -1)
        intermediate = ACTIVATIONS[activation][1](parts[0], parts[-1])
        return intermediate, down(intermediate, expert)

    return {name: own[0] for name, own in made.items()}, run


def batch(device, tokens, parts=2):
    dtype = torch.float32 if device == "cpu" else torch.float16
    x, addend = torch.randn(tokens, HIDDEN), torch.randn(tokens, TOP_K, parts * WIDTH)
    ids = torch.randint(-1, EXPERTS, (tokens, TOP_K))
    ids[0, 0] = 1
    addend[ids < 0] = torch.nan
    return x.to(dtype), ids, torch.rand(tokens, TOP_K), addend.to(dtype)


def kernels_for(layer, *arguments, **adapter):
    """The planner's choice, and each kernel that doesn't refuse the call."""
    plan = layer.plan(len(arguments[0]), TOP_K)
    yield None
    for kernel in [plan.kernel, *plan.rejected]:
        try:
            layer(*arguments, kernel=kernel, **adapter)
        except ValueError as error:
            assert "can't run this" in str(error)
        else:
            yield kernel


@pytest.mark.parametrize("tokens", [1, 5, 400])
@pytest.mark.parametrize(
    ("activation", "extras"),
    [("swiglu", ""), ("relu2", ""), ("situ", "shared"), ("geglu", "weighed"), ("swiglu", "pieces")],
)
def test_an_addend_and_the_intermediate(device, tokens, activation, extras):
    weights, run = mlp(activation, EXPERTS, pre_quant_scale=0.5 + torch.rand(WIDTH))
    shared, run_shared = mlp(activation)
    options = {"shared": shared} if extras in ("shared", "pieces") else {}
    options |= {"weights_on_input": extras == "weighed", "activation": activation}
    layer = anyfp4.MoE(**weights, **options, device=device)
    if extras == "pieces":
        limit = layer.workspace_bytes(3, TOP_K)
        layer = anyfp4.MoE(**weights, **options, device=device, workspace_limit=limit)
    x, ids, shares, addend = batch(device, tokens, len(weights) - 1)

    expected = run_shared(x.double(), 0)[1] if "shared" in options else x.double() * 0
    between = torch.zeros(tokens, TOP_K, WIDTH).double()
    for token, slot in (ids >= 0).nonzero().tolist():
        share = shares[token, slot].double()
        before, after = (share, 1) if extras == "weighed" else (1, share)
        between[token, slot], y = run(
            before * x[token].double(), addend[token, slot], ids[token, slot]
        )
        expected[token] += after * y

    *arguments, addend = (own.to(device) for own in (x, ids, shares, addend))
    ran = list(kernels_for(layer, *arguments, addend=addend))
    assert len(ran) > (1 if device == "cpu" else 9)
    for kernel in ran:
        intermediate = addend.new_full(between.shape, UNTOUCHED)
        y = layer(*arguments, addend=addend, intermediate=intermediate, kernel=kernel)
        expect_close(y, expected, roundings=6)
        expect_close(intermediate.cpu()[ids >= 0], between[ids >= 0], roundings=3)
        assert (intermediate.cpu()[ids < 0] == UNTOUCHED).all()
        assert torch.equal(layer(*arguments, addend=addend, kernel=kernel), y)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_an_addend_gives_the_bits_of_a_bias_at_any_precision(device, format):
    """A global scale that is a power of two makes the sum round alike, with or without an FMA."""
    x, ids, shares, _ = (own.to(device) for own in batch(device, 200))
    ids, bias = ids.clamp(min=0), torch.randn(2, EXPERTS, HIDDEN).to(x.dtype)
    first = [random_weight(format, EXPERTS, HIDDEN, HIDDEN)[0] for _ in bias]
    down = random_weight(format, EXPERTS, HIDDEN, HIDDEN, pre_quant_scale=torch.rand(HIDDEN))[0]

    def layer_with(biases):
        pairs = zip(first, biases, strict=True)
        parts = [anyfp4.Weight(format, own.codes, own.scales, 2**-4, bias=b) for own, b in pairs]
        return anyfp4.MoE(*parts, down, precision="a4", device=device)

    plain, biased = layer_with([None, None]), layer_with(bias.float())
    addend = torch.cat(list(bias), -1).to(device)[ids]
    for kernel in filter(None, kernels_for(plain, x, ids, shares, addend=addend)):
        y = plain(x, ids, shares, addend=addend, kernel=kernel)
        assert torch.equal(y, biased(x, ids, shares, kernel=kernel)), kernel


def test_the_intermediate_alone_is_that_of_no_addend(device):
    layer = anyfp4.MoE(**mlp("swiglu", EXPERTS)[0], device=device)
    *arguments, addend = (own.to(device) for own in batch(device, 9))
    alone, beside = addend.new_zeros(2, 9, TOP_K, WIDTH)
    y = layer(*arguments, intermediate=alone)
    assert torch.equal(layer(*arguments, addend=torch.zeros_like(addend), intermediate=beside), y)
    assert alone.any() and torch.equal(alone, beside)


def test_the_first_such_call_can_be_captured(gpu):
    layer = anyfp4.MoE(**mlp("swiglu", EXPERTS)[0], device=gpu)
    *arguments, addend = (own.to(gpu) for own in batch(gpu, 9))
    replayed, direct = addend.new_zeros(2, 9, TOP_K, WIDTH)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(*arguments, addend=addend, intermediate=replayed)
    graph.replay()
    assert torch.equal(layer(*arguments, addend=addend, intermediate=direct), y)
    assert direct.any() and torch.equal(replayed, direct)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda own: {"addend": own[..., :WIDTH]}, r"addend must be \[4, 2, 96\]"),
        (lambda own: {"addend": own.double()}, "addend must be torch.float.., as x is"),
        (lambda own: {"intermediate": own}, r"intermediate must be \[4, 2, 48\]"),
        (lambda own: {"intermediate": own[..., :WIDTH]}, "intermediate must be contiguous"),
        (lambda own: {"addend": own, "intermediate": own[:2].view(4, 2, -1)}, "overlap addend"),
        (lambda own: {"addend": own, "out": own.view(-1, HIDDEN)[:4]}, "overlap x, out"),
    ],
)
def test_bad_arrays_are_refused(device, make, cause):
    layer = anyfp4.MoE(**mlp("swiglu", EXPERTS)[0], device=device)
    *arguments, addend = (own.to(device) for own in batch(device, 4))
    with pytest.raises((TypeError, ValueError), match=cause):
        layer(*arguments, **make(addend))
