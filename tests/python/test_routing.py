"""Routing from logits, against each model's formula in FP64."""

import anyfp4
import numpy as np
import pytest
import torch

STEP = 2.0**-23

# Experts, top_k, scoring and options. True stands for a random vector.
ROUTERS = {
    "qwen3": (128, 8, "softmax", {}),
    "qwen3-unnormalized": (512, 10, "softmax", {"normalize": False}),
    "gpt-oss": (128, 4, "softmax", {"logit_bias": True}),
    "deepseek-v3": (256, 8, "sigmoid", {"correction_bias": True, "groups": 8, "top_groups": 4}),
    "nemotron-3": (512, 22, "sigmoid", {"correction_bias": True, "scale": 5.0}),
    "deepseek-v4": (384, 6, "sqrt_softplus", {"correction_bias": True, "scale": 1.5}),
    "llama-4": (16, 1, "sigmoid", {"normalize": False}),
    "gemma-4": (128, 8, "softmax", {"expert_scale": True}),
    "one-expert": (1, 1, "softmax", {}),
    "every-expert": (333, 333, "sigmoid", {}),
    "many": (2500, 70, "sigmoid", {"correction_bias": True, "groups": 250, "top_groups": 9}),
    "groups-of-one": (7, 2, "sigmoid", {"groups": 7, "top_groups": 3}),
}


def scores_of(z, scoring):
    if scoring == "softmax":
        return z.softmax(-1)
    return z.sigmoid() if scoring == "sigmoid" else torch.logaddexp(z, torch.tensor(0.0)).sqrt()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("router", ROUTERS)
def test_matches_the_formula(device, dtype, router):
    torch.manual_seed(0)
    experts, top_k, scoring, options = ROUTERS[router]
    vectors = {name: torch.randn(experts) for name, value in options.items() if value is True}
    logits = (2 * torch.randn(37, experts)).to(dtype)
    on_device = {name: vector.to(device) for name, vector in vectors.items()}
    ids, weights = anyfp4.route(logits.to(device), top_k, scoring, **options | on_device)
    assert (ids.dtype, weights.dtype, ids.shape) == (torch.int32, torch.float32, (37, top_k))
    ids = ids.cpu().long()
    assert (ids.sort().values.diff() > 0).all()

    z = logits.double() + vectors.get("logit_bias", 0)
    scores = scores_of(z, scoring)
    merits = scores + vectors.get("correction_bias", 0)
    if "groups" in options:
        grouped = merits.view(37, options["groups"], -1)
        sums = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
        kept = sums.argsort(descending=True, stable=True).argsort() < options["top_groups"]
        merits = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    # exp() turns the rounding of its argument into a relative error of |z| steps. Then come the
    # sums, and a few operations. Experts that tie within that may come in either order.
    error = (4 * z.abs().max() + experts + top_k + 16) * STEP
    slack = error * scores.max() + 2 * STEP * merits.max().abs()
    assert ((merits.gather(1, ids) - merits.topk(top_k).values).abs() <= slack).all()

    expected = scores.gather(1, ids)
    if options.get("normalize", True):
        expected /= expected.sum(-1, keepdim=True)
    expected *= options.get("scale", 1) * vectors.get("expert_scale", torch.ones(experts))[ids]
    assert ((weights.cpu() - expected).abs() <= error * expected.abs()).all()


def test_order_is_exact_where_scores_saturate_tie_or_are_not_numbers(device):
    nan, inf = torch.nan, torch.inf
    rows = [[30, 40, 50, 20], [-0.0, 0, 0, 0], [nan, -inf, nan, -200], [nan] * 4]
    ids, weights = anyfp4.route(torch.tensor(rows, device=device), 3, "sigmoid")
    assert ids.tolist() == [[2, 1, 0], [0, 1, 2], [3, 1, 0], [0, 1, 2]]
    assert weights[:2].isfinite().all() and weights[2:].isnan().all()


def test_a_group_that_lost_is_never_chosen_from(device):
    # Masking it with zeros would put its experts above these negative merits.
    bias = torch.tensor([-9.0, -9, -3, -2], device=device)
    logits = torch.zeros(1, 4, device=device)
    ids, weights = anyfp4.route(logits, 2, "sigmoid", correction_bias=bias, groups=2, top_groups=1)
    assert (ids.tolist(), weights.tolist()) == ([[3, 2]], [[0.5, 0.5]])


def test_scores_of_zero_give_weights_of_zero(device):
    _, weights = anyfp4.route(torch.full((1, 4), -200.0, device=device), 2, "sigmoid")
    assert weights.tolist() == [[0, 0]]


@pytest.mark.parametrize("tokens", [1, 5, 700])
@pytest.mark.parametrize("top_k", [4, 40])
def test_padding_gets_no_experts(device, tokens, top_k):
    torch.manual_seed(0)
    logits = torch.randn(tokens, 64, device=device)
    padding = (torch.arange(2 * tokens, device=device) % 3 == 0)[::2]
    ids, weights = anyfp4.route(logits, top_k)
    ids[padding], weights[padding], logits[padding] = -1, 0, torch.nan
    given = anyfp4.route(logits, top_k, padding=padding)
    assert torch.equal(given[0], ids) and torch.equal(given[1], weights)


def test_views_batches_and_numpy():
    logits = np.arange(48, dtype=np.float16).reshape(2, 3, 8)
    for view, best in ((logits[..., :5], 4), (logits[..., ::-2], 0), (logits[0, 0], 7)):
        ids, weights = anyfp4.route(view, 1, logit_bias=np.zeros(view.shape[-1], np.float16))
        assert isinstance(ids, np.ndarray) and ids.shape == (*view.shape[:-1], 1)
        assert (ids == best).all() and (weights == 1).all()
    assert anyfp4.route(logits[:0], 2)[0].shape == (0, 3, 2)


def test_a_graph_replays_with_new_logits(gpu):
    logits = torch.zeros(9, 64, device=gpu)
    anyfp4.route(logits, 4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ids, _ = anyfp4.route(logits, 4)
    for _ in range(3):
        logits.copy_(torch.rand(9, 64).argsort())
        graph.replay()
        assert (ids == logits.topk(4).indices).all()


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
        ({"top_k": 9}, ValueError, "at most 8"),
        ({"scoring": "tanh"}, ValueError, "unknown scoring 'tanh'"),
        ({"groups": 3}, ValueError, "8 experts can't be split into 3"),
        ({"groups": 2, "top_groups": 3}, ValueError, "top_groups must be 1 to 2"),
        ({"groups": 4, "top_groups": 1, "top_k": 3}, ValueError, "the 2 experts that can be"),
        ({"padding": torch.zeros(2)}, TypeError, "padding must be bool"),
        ({"padding": torch.zeros(9, dtype=torch.bool)}, ValueError, r"padding must be \[.\], not"),
        ({"scale": 0}, ValueError, "must not be zero"),
        ({"scale": np.inf}, ValueError, "must be finite"),
        ({"logit_bias": torch.zeros(7)}, ValueError, r"logit_bias must be \[8\]"),
        ({"expert_scale": [1] * 8}, TypeError, "expert_scale must be a torch tensor"),
        ({"logits": torch.zeros(1, 8).double()}, TypeError, "logits must be bfloat16"),
    ],
)
def test_bad_arguments(options, error, cause):
    with pytest.raises(error, match=cause):
        anyfp4.route(**{"logits": torch.zeros(1, 8), "top_k": 2} | options)
