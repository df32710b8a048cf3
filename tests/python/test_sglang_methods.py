"""The calls that SGLang's layers make, for a GPU machine without SGLang. tests/sglang has the real
engine, on a CPU."""

import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from anyfp4._source import Source
from cases import EXPERTS, FIXTURES, OUT, SPARSE
from test_fusion import expect_close

HIDDEN, WIDTH, COUNT, TOP_K = 128, 64, 4, 2
# The second of two ranks.
STUBS = {
    "distributed.utils": {"get_group_rank_size": lambda group: (1, 2)},
    "layers.moe.token_dispatcher": {"StandardCombineInput": lambda states: states},
    "layers.moe.topk": {"TopKOutputChecker": SimpleNamespace(format_is_standard=lambda _: True)},
    "layers.quantization.base_config": {"FusedMoEMethodBase": object, "LinearMethodBase": object},
}


@pytest.fixture
def methods(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("ANYFP4_PRECISION", "a16")
    for name, members in STUBS.items():
        monkeypatch.setitem(sys.modules, f"sglang.srt.{name}", SimpleNamespace(**members))
    yield importlib.import_module("anyfp4._sglang.methods")
    del sys.modules["anyfp4._sglang.methods"]


def stored(name):
    return torch.from_numpy(np.load(FIXTURES / "expected" / f"{SPARSE}.npz")[name]).double()


def activations(device, *shape):
    return torch.randn(shape).to(torch.float32 if device == "cpu" else torch.float16)


def replayed(device, call, *inputs):
    """On a GPU, from a graph that was captured on other values."""
    if device == "cpu":
        return call(*inputs)
    static = [torch.zeros_like(own, device=device) for own in inputs]
    call(*static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = call(*static)
    for to, own in zip(static, inputs, strict=True):
        to.copy_(own)
    graph.replay()
    return y


@pytest.mark.parametrize("tokens", [1, 70])
def test_a_ranks_columns_of_a_linear_layer(methods, device, tokens):
    source = Source(FIXTURES / SPARSE)
    assert source.tag(OUT)
    method, layer = methods.Fp4LinearMethod(source, OUT), SimpleNamespace(bias=None, tp_group=None)
    with torch.device(device):
        method.create_weights(layer, HIDDEN // 2, [HIDDEN], HIDDEN, weight_loader=None)
    layer.weight.data.copy_(dict(source.tensors())[f"{OUT}.weight"])
    method.process_weights_after_loading(layer)

    x = activations(device, tokens, HIDDEN // 2)
    y = replayed(device, lambda x: method.apply(layer, x), x)
    expect_close(y, x.double() @ stored(OUT)[:, HIDDEN // 2 :].T, 1)


@pytest.mark.parametrize("tokens", [1, 70])
def test_a_ranks_experts_with_a_routed_factor(methods, device, tokens):
    source, local, factor = Source(FIXTURES / SPARSE), COUNT // 2, 2.5
    method = methods.Fp4MoeMethod(source, source.experts_in(EXPERTS))
    layer = SimpleNamespace(
        **{"num_experts": COUNT, "num_local_experts": local, "moe_ep_rank": 1},
        **{"hidden_size": HIDDEN, "intermediate_size_per_partition": WIDTH},
        **{"moe_tp_size": 1, "moe_tp_rank": 0},
    )
    config = {"no_combine": False, "apply_router_weight_on_input": False}
    with torch.device(device):
        method.create_weights(layer)
    method.create_moe_runner(
        layer, SimpleNamespace(**config, **methods.PLAIN_SWIGLU, routed_scaling_factor=factor)
    )
    method.process_weights_after_loading(layer)

    # Experts of other ranks come as -1.
    x, weights = activations(device, tokens, HIDDEN), torch.rand(tokens, TOP_K)
    ids = torch.randint(-1, local, (tokens, TOP_K), dtype=torch.int32)
    ids[0] = torch.tensor([1, -1])
    expected = 0
    for own in range(local):
        gate, up, down = (
            stored(f"{EXPERTS}.{local + own}.{role}_proj") for role in ("gate", "up", "down")
        )
        hidden = torch.nn.functional.silu(x.double() @ gate.T) * (x.double() @ up.T)
        expected += (weights.double() * (ids == own)).sum(1, keepdim=True) * (hidden @ down.T)

    def call(x, ids, weights):
        routing = SimpleNamespace(topk_ids=ids, topk_weights=weights)
        return method.apply(layer, SimpleNamespace(hidden_states=x, topk_output=routing))

    # On a CPU, SGLang's models apply the factor themselves.
    y = replayed(device, call, x, ids, weights)
    expect_close(y, expected * (1 if device == "cpu" else factor), 3)
