"""`layer.storage` and `layer.unpack()`."""

import copy
import pickle
import subprocess
import sys

import anyfp4
import numpy as np
import pytest
import torch
from conftest import FIXTURES

FLOATS = ("global_scale", "input_scale", "input_scale_fp8", "pre_quant_scale", "bias")


def weight(seed, *shape, format="mxfp4", **options):
    torch.manual_seed(seed)
    *rows, columns = shape
    block, lowest, count = (32, 120, 4) if format == "mxfp4" else (16, 0x30, 16)
    codes = torch.randint(256, (*rows, columns // 2), dtype=torch.uint8)
    scales = torch.randint(lowest, lowest + count, (*rows, columns // block), dtype=torch.uint8)
    options = {"global_scale": torch.rand(rows[:-1]) + 0.5, "bias": torch.randn(rows)} | options
    return anyfp4.Weight(format, codes, scales, **options)


def experts(seed, **options):
    shapes = {"gate": (3, 96, 160), "up": (3, 96, 160), "down": (3, 160, 96)}
    return {name: weight(seed + i, *own, **options) for i, (name, own) in enumerate(shapes.items())}


def batch(device, tokens, dtype=torch.bfloat16):
    ids = torch.rand(tokens, 3).argsort()[:, :2]
    return [own.to(device) for own in (torch.randn(tokens, 160, dtype=dtype), ids, ids / 3 + 0.2)]


def expect_same(actual, expected):
    for field in ("format", "shape", "block", "high_nibble_first"):
        assert getattr(actual, field) == getattr(expected, field)
    assert torch.equal(actual.codes.cpu(), expected.codes.cpu())
    assert torch.equal(actual.scales.cpu(), expected.scales.cpu())
    for field in FLOATS:
        own, other = getattr(actual, field), getattr(expected, field)
        assert (own is None and other is None) or own.tobytes() == other.tobytes(), field


def exchange(first, row, second, other_row):
    for a, b in zip(first.storage, second.storage, strict=True):
        a[row], b[other_row] = b[other_row].clone(), a[row].clone()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_unpack_gives_what_went_in(device, format):
    smoothing = {"format": format, "pre_quant_scale": torch.rand(96)}
    parts = [
        weight(0, 5, 96, input_scale=0.0, high_nibble_first=True, **smoothing),
        weight(1, 131, 96, input_scale_fp8=float("nan"), bias=None, **smoothing),
    ]
    unpacked = anyfp4.Linear(parts, device=device).unpack()
    assert unpacked[0].codes.device.type == device
    for actual, expected in zip(unpacked, parts, strict=True):
        expect_same(actual, expected)

    given = experts(0, format=format, input_scale=torch.rand(3))
    given["down"] = weight(5, 3, 160, 96, pre_quant_scale=torch.rand(3, 96))
    unpacked = anyfp4.MoE(**given, device=device).unpack("cpu")
    assert list(unpacked) == ["gate", "up", "down"]
    for name, expected in given.items():
        expect_same(unpacked[name], expected)
    ungated = anyfp4.MoE(None, given["up"], given["down"], "relu2", device=device)
    assert list(ungated.unpack()) == ["up", "down"]


@pytest.mark.parametrize(
    "name", ["gptoss-mxfp4", "llama4-modelopt-nvfp4", "qwen3moe-modelopt-nvfp4"]
)
def test_a_checkpoints_experts_are_copied_with_their_options(device, name):
    checkpoint = anyfp4.Checkpoint(FIXTURES / name)
    module = next(name for name, own in checkpoint.layers.items() if own["op"] == "moe")
    layer = checkpoint.moe(module, device=device, workspace_limit=1 << 24)
    x = torch.randn(5, layer.inputs, dtype=torch.bfloat16, device=device) * 9
    routing = anyfp4.route(x[:, : layer.experts], 2)
    for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert duplicate.storage[0].data_ptr() != layer.storage[0].data_ptr()
        assert torch.equal(duplicate(x, *routing), layer(x, *routing))
        assert duplicate.plan(10**6, 2) == layer.plan(10**6, 2)


def test_storage_is_all_of_the_packed_weights(device):
    for layer, rows in (
        (anyfp4.MoE(**experts(0), device=device), (3,)),
        (anyfp4.Linear(weight(0, 40, 96), device=device), ()),
    ):
        assert isinstance(layer.storage, tuple)
        assert {(own.dtype, own.device.type, own.shape[:-1]) for own in layer.storage} == {
            (torch.uint8, device, rows)
        }
        assert sum(own.nbytes for own in layer.storage) == layer.packed_bytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_exchanging_rows_exchanges_experts(device, dtype):
    """One of them has scales that neither FP8 nor FP16 holds, and its new layer must find out."""
    narrow, wide = experts(0), experts(3)
    wide["down"].scales[2, :, 0] = 90
    with torch.inference_mode():
        first, second = (anyfp4.MoE(**own, precision="a8", device=device) for own in (narrow, wide))
        exchange(first, 0, second, 2)
    for name in narrow:
        for field in ("codes", "scales", "global_scale", "bias"):
            a, b = (torch.tensor(np.asarray(getattr(own[name], field))) for own in (narrow, wide))
            a[0], b[2] = b[2].clone(), a[0].clone()
            for own, values in ((narrow, a), (wide, b)):
                setattr(own[name], field, values.numpy() if values.is_floating_point() else values)
    for layer, given in ((first, narrow), (second, wide)):
        fresh = anyfp4.MoE(**given, precision="a8", device=device)
        inputs = batch(device, 4000 if device == "cuda" else 9, dtype)
        assert torch.equal(layer(*inputs), fresh(*inputs))
        assert layer.plan(4000, 2, dtype=dtype) == fresh.plan(4000, 2, dtype=dtype)
        expect_same(layer.unpack()["down"], given["down"])


def test_an_expert_that_scales_its_input_otherwise_is_refused(device):
    def layer(seed):
        given, scale = experts(seed), torch.rand(160)
        given |= {name: weight(0, 3, 96, 160, pre_quant_scale=scale) for name in ("gate", "up")}
        return anyfp4.MoE(**given, device=device)

    first, second = layer(0), layer(3)
    exchange(first, 1, second, 1)
    with pytest.raises(ValueError, match="pre_quant_scale must be the same"):
        first(*batch(device, 2))


def test_a_graph_follows_experts_that_move_within_their_layer(gpu):
    layer, (x, ids, weights) = anyfp4.MoE(**experts(0), device=gpu), batch(gpu, 50)
    expected = layer(x, ids, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(x, ids, weights)
    exchange(layer, 0, layer, 2)
    ids.copy_(2 - ids)
    graph.replay()
    assert torch.equal(out, expected)


def test_packing_holds_only_its_source_and_its_result(gpu):
    """As an engine has them: gate and up are halves of one tensor on the GPU."""
    codes = torch.randint(256, (16, 2048, 1024), dtype=torch.uint8, device=gpu)
    scales = torch.full((16, 2048, 64), 127, dtype=torch.uint8, device=gpu)
    halves = zip(codes.chunk(2, 1), scales.chunk(2, 1), strict=True)
    gate, up = (anyfp4.Weight("mxfp4", *half) for half in halves)
    down = anyfp4.Weight("mxfp4", codes[..., :512], scales[..., :32])
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    layer = anyfp4.MoE(gate, up, down)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert torch.cuda.memory_allocated() - before >= layer.packed_bytes
    for actual, expected in zip(layer.unpack().values(), (gate, up, down), strict=True):
        expect_same(actual, expected)
    del layer, actual
    assert torch.cuda.memory_allocated() == before


def test_sources_may_have_any_strides(device):
    given = weight(0, 3, 96, 160)
    for view in (
        lambda own: own[:, ::2],
        lambda own: own[:, ::-1],
        lambda own: np.asfortranarray(own[:, 48:]),
        lambda own: np.broadcast_to(own[0, :48], (3, 48, own.shape[-1])),
    ):
        codes, scales = (view(own.numpy())[:, :32] for own in (given.codes, given.scales))
        up = anyfp4.Weight("mxfp4", codes, scales)
        unpacked = anyfp4.MoE(None, up, weight(1, 3, 160, 32), "relu2", device=device).unpack("cpu")
        assert np.array_equal(unpacked["up"].codes.numpy(), codes)
        assert np.array_equal(unpacked["up"].scales.numpy(), scales)


def test_without_torch_storage_is_numpys():
    program = """
import copy, sys, anyfp4, numpy as np
codes = np.arange(48, dtype=np.uint8).reshape(3, 16)
layer = anyfp4.Linear(anyfp4.Weight("mxfp4", codes, codes[:, :1] + 100), device="cpu")
assert all(type(own) is np.ndarray and own.ndim == 1 for own in layer.storage)
assert np.array_equal(copy.deepcopy(layer).unpack()[0].codes, codes)
assert "torch" not in sys.modules
import anyfp4.nn, torch
module, x = anyfp4.nn.Linear(layer), torch.ones(32)
assert torch.equal(copy.deepcopy(module)(x), torch.from_numpy(layer(x.numpy())))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
