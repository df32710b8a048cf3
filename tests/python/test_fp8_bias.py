"""With inputs of one sign, FP8 sums on SM89 and Hopper lose a share of themselves."""

import anyfp4
import pytest
import torch
from tiny_models import decode

TOKENS = 2048


def leaning(format, excess, *shape):
    """Rows that have about so many more positive weights than negative ones, and their values."""
    *rows, columns = shape
    codes = torch.randint(1, 8, shape) + 8 * (torch.rand(shape) < (1 - excess / columns) / 2)
    codes = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
    if format == "nvfp4":
        scales = (torch.rand(*rows, columns // 16) + 0.5).to(torch.float8_e4m3fn)
    else:
        scales = torch.randint(126, 129, (*rows, columns // 32)).byte()
    return anyfp4.Weight(format, codes, scales), decode(codes, scales).double()


def bias_of(y, exact):
    return ((y.double() * exact).sum() / exact.square().sum() - 1).item()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("columns", [512, 4096, 16384])
def test_no_linear_layer_is_biased_by_a_hundredth(gpu, format, columns):
    torch.manual_seed(0)
    x = torch.randn(TOKENS, columns).abs().to(gpu, torch.bfloat16)
    precisions = {}
    # Chance adds about 2 x columns / excess to the lean, which must stay under 500 for FP8.
    for excess in (0, 400, min(1024, columns), columns, -columns):
        weight, values = leaning(format, excess, 4096, columns)
        layer = anyfp4.Linear(weight, "a8", gpu)
        assert abs(bias_of(layer(x), x.double() @ values.to(gpu).T)) < 0.01, excess
        precisions[excess] = layer.plan(TOKENS).precision
    assert precisions[400] == precisions[0]


@pytest.mark.parametrize("excess", [0, 160, 400, 2048])
def test_no_moe_is_biased_by_a_hundredth(gpu, excess):
    torch.manual_seed(0)
    (up, first), (down, second) = (leaning("mxfp4", excess, 2, 2048, 2048) for _ in range(2))
    x = torch.randn(TOKENS, 2048).abs().to(gpu, torch.bfloat16)
    ids, weights = torch.arange(2).repeat(TOKENS, 1).to(gpu), torch.ones(TOKENS, 2, device=gpu)
    y = anyfp4.MoE(None, up, down, "relu2", "a8", gpu)(x, ids, weights)
    exact = (x.double() @ first.to(gpu).mT).relu().square() @ second.to(gpu).mT
    assert abs(bias_of(y, exact.sum(0))) < 0.01
