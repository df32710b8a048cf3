"""Gradients through our modules, against FP64 autograd through the dequantized weights."""

import anyfp4
import anyfp4.nn
import pytest
import torch
from anyfp4 import _gradients
from tiny_models import decode
from torch.nn.functional import gelu, silu

# As the models write them.
ACTIVATIONS = {
    "swiglu": ({}, lambda g, u: silu(g) * u),
    "swiglu_clamped": ({"limit": 1.5}, lambda g, u: silu(g.clamp(max=1.5)) * u.clamp(-1.5, 1.5)),
    "swiglu_step": ({"limit": 1.5}, lambda g, u: silu(g).clamp(max=1.5) * u.clamp(-1.5, 1.5)),
    "gpt_oss": (
        {"limit": 1.5},
        lambda g, u: silu(1.702 * g.clamp(max=1.5)) / 1.702 * (u.clamp(-1.5, 1.5) + 1),
    ),
    "geglu": ({}, lambda g, u: gelu(g, approximate="tanh") * u),
    "situ": ({}, lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh()),
    "relu2": ({}, lambda _, u: u.relu() ** 2),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_weight(format, *shape, swapped=False, **options):
    """And the function that it stands for, of an input and an expert."""
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    block, one = (16, 0x38) if format == "nvfp4" else (32, 127)
    scales = torch.randint(one - 1, one + 1, (*shape[:-1], shape[-1] // block), dtype=torch.uint8)
    factors, bias = 0.03 + 0.03 * torch.rand(shape[:-2]), torch.randn(shape[:-1])
    typed = scales.view(torch.float8_e4m3fn) if format == "nvfp4" else scales
    values = decode(codes, typed).double() * factors[..., None, None]
    values = values * options.get("pre_quant_scale", 1)
    stored = codes << 4 | codes >> 4 if swapped else codes
    weight = anyfp4.Weight(
        format, stored, scales, factors, bias=bias, high_nibble_first=swapped, **options
    )
    return weight, lambda x, expert=...: x @ values[expert].T + bias[expert]


def expect_same_gradients(ours, reference, inputs, device, roundings):
    dtype = torch.float32 if device == "cpu" else torch.float16
    inputs = [own.to(dtype) for own in inputs]
    exact = [own.double().requires_grad_() for own in inputs]
    given = [own.to(device).requires_grad_() for own in inputs]
    y = reference(*exact)
    grad = torch.randn(y.shape).to(dtype)
    found = torch.autograd.grad(ours(*given), given, grad.to(device))
    roundoff = 8 * 2**-24 if device == "cpu" else 2**-11  # as in test_pretrained.py
    for own, expected in zip(found, torch.autograd.grad(y, exact, grad.double()), strict=True):
        assert own.dtype == dtype and expected.any()
        # Eight deviations of the sum of so many roundings.
        tolerance = 8 * roundings**0.5 * roundoff * expected.square().mean().sqrt()
        torch.testing.assert_close(own.double().cpu(), expected, rtol=roundoff, atol=tolerance)


@pytest.mark.parametrize(("format", "swapped"), [("nvfp4", False), ("mxfp4", True)])
def test_through_a_fused_linear_layer(device, monkeypatch, format, swapped):
    monkeypatch.setattr(_gradients, "_MOST_EXPANDED", 96 * 16)
    options = {"swapped": swapped, "pre_quant_scale": 0.5 + torch.rand(96)}
    weights, parts = zip(*(random_weight(format, n, 96, **options) for n in (37, 8)), strict=True)
    module = anyfp4.nn.Linear(anyfp4.Linear(weights, device=device))
    expect_same_gradients(
        module,
        lambda x: torch.cat([part(x) for part in parts], -1),
        [torch.randn(2, 5, 96)],
        device,
        roundings=3,
    )


@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_through_experts_and_to_the_router(device, activation, on_input):
    constants, activate = ACTIVATIONS[activation]
    if device == "cuda" and constants:
        pytest.skip("in FP16 a rounding could cross a limit, and the formula is the CPU's")
    shapes = ((3, 32, 64), (3, 32, 64), (3, 64, 32))
    weights, (gate, up, down) = zip(*(random_weight("nvfp4", *own) for own in shapes), strict=True)
    table = [2, -1, 0, 1]
    options = {"expert_map": table, "weights_on_input": on_input, "routed_scale": 2.5} | constants
    gated = None if activation == "relu2" else weights[0]
    module = anyfp4.nn.MoE(anyfp4.MoE(gated, *weights[1:], activation, device=device, **options))
    # With an expert twice, one that is elsewhere, and ids that name none.
    ids = torch.tensor([[0, 2], [3, 3], [1, 0], [-1, 9], [2, 3]])

    def reference(x, shares):
        y = torch.zeros_like(x)
        for token, slot in torch.cartesian_prod(torch.arange(5), torch.arange(2)).tolist():
            expert = dict(enumerate(table)).get(ids[token, slot].item(), -1)
            if expert >= 0:
                before, after = (shares[token, slot], 1)[:: 1 if on_input else -1]
                own = x[token] * before
                y[token] += after * down(activate(gate(own, expert), up(own, expert)), expert)
        return 2.5 * y

    expect_same_gradients(
        lambda x, shares: module(x, ids.to(device), shares),
        reference,
        [torch.randn(5, 64), torch.rand(5, 2)],
        device,
        roundings=12,
    )


def test_no_weights_are_kept_for_the_backward_pass():
    linear = anyfp4.nn.Linear(anyfp4.Linear(random_weight("nvfp4", 64, 64)[0], device="cpu"))
    weights = [random_weight("nvfp4", 2, 64, 64)[0] for _ in range(3)]
    experts = anyfp4.nn.MoE(anyfp4.MoE(*weights, device="cpu"))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda own: kept.append(own.shape), id):
        x = linear(torch.randn(3, 64, requires_grad=True))
        experts(x, torch.zeros(3, 1, dtype=torch.long), torch.ones(3, 1))
    assert kept == [(3, 64), (3, 1), (3, 1)]
