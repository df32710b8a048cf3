"""An activation in a linear layer, shared experts, and routing from logits."""

import copy
import pickle

import anyfp4
import anyfp4.nn
import pytest
import torch
from anyfp4 import _gradients
from test_gradients import ACTIVATIONS, expect_same_gradients, random_weight
from test_routing import ROUTERS
from test_storage import expect_same, experts, weight


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def expect_close(actual, expected, roundings):
    """Within eight deviations of the sum of so many roundings, as for the gradients."""
    roundoff = 8 * 2**-24 if actual.dtype == torch.float32 else 2**-11
    tolerance = 8 * roundings**0.5 * roundoff * expected.square().mean().sqrt()
    torch.testing.assert_close(actual.double().cpu(), expected, rtol=roundoff, atol=tolerance)


def mlp(*leading, width, hidden=64):
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    made = {name: random_weight("nvfp4", *leading, *own) for name, own in shapes.items()}

    def run(x, expert=...):
        gate, up, down = (own[1] for own in made.values())
        return down(torch.nn.functional.silu(gate(x, expert)) * up(x, expert), expert)

    return {name: own[0] for name, own in made.items()}, run


def shared_expert(seed, width, **options):
    shapes = {"gate": (width, 160), "up": (width, 160), "down": (160, width)}
    return {name: weight(seed + i, *own, **options) for i, (name, own) in enumerate(shapes.items())}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activated_linear_layer_and_its_gradient(device, monkeypatch, activation):
    monkeypatch.setattr(_gradients, "_MOST_EXPANDED", 96 * 16)
    constants, activate = ACTIVATIONS[activation]
    weights, (gate, up) = zip(*(random_weight("nvfp4", 37, 96) for _ in range(2)), strict=True)
    parts = weights[1] if activation == "relu2" else weights
    layer = anyfp4.Linear(parts, device=device, activation=activation, **constants)
    x = torch.randn(2, 5, 96).to(torch.float32 if device == "cpu" else torch.float16)
    expect_close(layer(x.to(device)), activate(gate(x.double()), up(x.double())), roundings=3)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x.to(device)), layer(x.to(device)))
    if device == "cpu" or not constants:  # In FP16 a rounding could cross a limit.
        module = anyfp4.nn.Linear(layer)
        expect_same_gradients(module, lambda x: activate(gate(x), up(x)), [x], device, roundings=8)


def test_layers_with_other_activations_trace_apart():
    parts = [weight(seed, 32, 64) for seed in range(2)]
    choices = ({}, {"activation": "swiglu"}, {"activation": "swiglu", "limit": 2})
    forms = {anyfp4.nn.Linear(anyfp4.Linear(parts, device="cpu", **own))._form for own in choices}
    assert len(forms) == len(choices)


@pytest.mark.parametrize("width", [16, 32, 80])
def test_a_shared_expert_and_its_gradients(device, width):
    (routed, run_routed), (shared, run_shared) = mlp(3, width=32), mlp(width=width)
    layer = anyfp4.MoE(**routed, shared=shared, routed_scale=2.5, device=device)
    ids = torch.tensor([[0, 2], [1, 3], [-1, -1], [2, 1]])

    def reference(x, shares, gates):
        y = gates * run_shared(x)
        for expert in range(3):
            y = y + 2.5 * (shares * (ids == expert)).sum(1, keepdim=True) * run_routed(x, expert)
        return y

    dtype = torch.float32 if device == "cpu" else torch.float16
    inputs = [own.to(dtype) for own in (torch.randn(4, 64), torch.rand(4, 2), torch.rand(4, 1))]
    x, shares, gates = (own.to(device) for own in inputs)
    exact = [own.double() for own in inputs]
    expect_close(layer(x, ids.to(device), shares, shared_weights=gates), reference(*exact), 6)
    expect_close(layer(x, ids.to(device), shares), reference(*exact[:2], 1), 6)
    module = anyfp4.nn.MoE(layer)
    expect_same_gradients(
        lambda x, shares, gates: module(x, ids.to(device), shares, gates),
        reference,
        inputs,
        device,
        roundings=12,
    )


@pytest.mark.parametrize(("format", "width"), [("mxfp4", 32), ("nvfp4", 208), ("mxfp4", 192)])
def test_a_shared_expert_is_kept_whole(device, format, width):
    shared = shared_expert(5, width, format=format)
    shared["down"] = weight(
        9, 160, width, format=format, pre_quant_scale=torch.rand(width), high_nibble_first=True
    )
    layer = anyfp4.MoE(**experts(0, format=format), shared=shared, device=device)
    assert (layer.experts, len(layer.storage[0])) == (3, 3 + -(-width // 96))
    for name, own in layer.unpack()["shared"].items():
        expect_same(own, shared[name])

    x = torch.randn(5, 160, dtype=torch.bfloat16, device=device)
    call = x, torch.tensor([[2]] * 5, device=device), x[:, :1], x[:, 1]
    module = anyfp4.nn.MoE(layer)
    expected = module(*call)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(other(*call), expected)
    packed = module._storage(), module._form, None
    torch.library.opcheck(torch.ops.anyfp4.packed_moe, (*call[:3], *packed, call[3]))

    blank = shared | {"up": weight(20, width, 160, format=format)}
    other = anyfp4.nn.MoE(anyfp4.MoE(**experts(9, format=format), shared=blank, device=device))
    other.load_state_dict(module.state_dict())
    assert torch.equal(other(*call), expected)


def test_a_shared_row_is_no_routed_expert():
    layer = anyfp4.MoE(**experts(0), shared=shared_expert(5, 96), device="cpu")
    for array in layer.storage:
        array[0] = array[3]
    with pytest.raises(ValueError, match="row 0 of the storage"):
        layer.refresh()


@pytest.mark.parametrize("router", ROUTERS)
def test_from_logits_gives_the_bits_of_route_and_a_call(device, router):
    count, top_k, scoring, options = ROUTERS[router]
    vectors = {name: torch.randn(count).to(device) for name in options if options[name] is True}
    table = [expert % 4 - 1 for expert in range(count, 0, -1)]
    layer = anyfp4.MoE(**experts(0), shared=shared_expert(5, 96), expert_map=table, device=device)
    for leading in ((1,), (2, 3), (0,)):
        x = torch.randn(*leading, 160, dtype=torch.bfloat16, device=device)
        logits = torch.randn(*leading, count + 8, dtype=torch.bfloat16, device=device)[..., :count]
        expected = layer(x, *anyfp4.route(logits, top_k, scoring, **options | vectors))
        actual = layer.from_logits(x, logits, top_k, scoring, **options | vectors)
        assert torch.equal(actual, expected)
        padded = options | vectors | {"padding": x[..., 0] >= x[..., :1, 0]}
        expected = layer(x, *anyfp4.route(logits, top_k, scoring, **padded))
        assert torch.equal(layer.from_logits(x, logits, top_k, scoring, **padded), expected)


def test_what_cannot_be_fused_says_why():
    routed, shared = experts(0), shared_expert(5, 96)
    layer, plain = (anyfp4.MoE(**routed, shared=own, device="cpu") for own in (shared, None))
    x, ids, part = torch.ones(2, 160), torch.zeros(2, 1, dtype=torch.int32), shared["up"]
    for action, cause in (
        (lambda: anyfp4.Linear(part, activation="swiglu"), "needs a gate"),
        (lambda: anyfp4.Linear([part] * 3, activation="swiglu"), "or one weight, not 3"),
        (lambda: anyfp4.Linear([part] * 2, activation="swish"), "swish"),
        (lambda: anyfp4.Linear([part] * 2, limit=7), "limit is a constant of an activation"),
        (lambda: anyfp4.MoE(**routed, shared={"up": part}), "must have 'up', 'down'"),
        (lambda: anyfp4.MoE(**routed, shared=shared | {"gate": None}), "needs a gate"),
        (lambda: anyfp4.MoE(**routed, shared=routed), "not a stack of 3"),
        (lambda: anyfp4.MoE(**routed, shared=shared | {"down": part}), "down must be 160x96"),
        (lambda: plain(x, ids, x[:, :1], shared_weights=x[:, 0]), "with a shared expert"),
        (lambda: layer(x, ids, x[:, :1], shared_weights=x), r"shared_weights must be \[2\]"),
        (lambda: layer.from_logits(x, x[:, :4], 1), "logits for 4 experts, but the layer has 3"),
        (lambda: layer.from_logits(x, x[:1, :3], 1), r"logits must be \[tokens, experts\]"),
        (lambda: layer.from_logits(x, x[:, :3], 4), "top_k must be"),
    ):
        with pytest.raises(ValueError, match=cause):
            action()
