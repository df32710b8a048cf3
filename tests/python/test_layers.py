"""The Python layers, against a reference written here in torch."""

import pickle
import subprocess
import sys

import anyfp4
import ml_dtypes
import numpy as np
import pytest
import torch
from anyfp4._arguments import Routing

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_weight(*shape, format="nvfp4", block=16, device="cpu", **options):
    """The weight, and its values before the global scale."""
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    scales = 0.3 + torch.rand(*shape[:-1], shape[-1] // block)
    scales = scales.to(torch.float8_e4m3fn if format == "nvfp4" else torch.float8_e8m0fnu)
    values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    weight = anyfp4.Weight(format, codes.to(device), scales.to(device), **options)
    return weight, values * scales.double().repeat_interleave(block, -1)


def ones(*shape):
    codes = np.full((*shape[:-1], shape[-1] // 2), 0x22, np.uint8)
    return anyfp4.Weight("nvfp4", codes, np.full((*shape[:-1], shape[-1] // 16), 0x38, np.uint8))


def tagged(experts, device, **options):
    """On 16 ones, expert e returns 4096 (e + 1)."""
    up = ones(experts, 16, 16)
    down = anyfp4.Weight("nvfp4", up.codes, up.scales, np.arange(1, experts + 1))
    return anyfp4.MoE(up=up, down=down, activation="relu2", device=device, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("format", "block"), [("nvfp4", 16), ("nvfp4", 32), ("mxfp4", 32)])
def test_fused_linear(device, dtype, format, block):
    bias = torch.randn(24).bfloat16()
    kind = {"format": format, "block": block, "device": device}
    q, q_values = random_weight(24, 96, global_scale=0.5, bias=bias, **kind)
    k, k_values = random_weight(7, 96, global_scale=torch.tensor([2.0]), **kind)
    matrix = torch.cat([0.5 * q_values, 2 * k_values])
    bias = torch.cat([bias.double(), torch.zeros(7)])

    x = torch.randn(2, 35, 96).to(dtype)
    y = anyfp4.Linear([q, k], device=device)(x.to(device))
    assert (y.dtype, y.shape, y.device.type) == (dtype, (2, 35, 31), device)
    expected = x.double() @ matrix.T + bias
    summing = 96 * 2.0**-23 * (x.double().abs() @ matrix.abs().T + bias.abs())
    assert (
        (y.cpu() - expected).abs() <= torch.finfo(dtype).eps / 2 * expected.abs() + summing
    ).all()


def test_gated_moe():
    global_scales = torch.tensor([0.01, 0.02, 0.03])
    gate, gate_values = random_weight(3, 48, 64, global_scale=global_scales)
    up, up_values = random_weight(3, 48, 64, global_scale=0.125)
    down, down_values = random_weight(3, 64, 48, bias=(bias := torch.randn(3, 64)))
    moe = anyfp4.MoE(gate=gate, up=up, down=down, device="cpu", limit=0.5, routed_scale=2.5)
    x = torch.randn(10, 64)
    weights, ids = torch.rand(10, 3).topk(2)

    g = torch.einsum("mkih,mh->mki", gate_values[ids], x.double()) * global_scales[ids, None]
    u = torch.einsum("mkih,mh->mki", up_values[ids], x.double()) * 0.125
    h = torch.nn.functional.silu(g.clamp(max=0.5)) * u.clamp(-0.5, 0.5)
    each = torch.einsum("mkhi,mki->mkh", down_values[ids], h) + bias[ids]
    expected = 2.5 * (weights[..., None] * each).sum(1)
    assert (moe(x, ids, weights) - expected).abs().max() <= 112 * 2.0**-23 * expected.abs().max()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_numpy_in_numpy_out(dtype):
    y = anyfp4.Linear(ones(3, 32), device="cpu")(np.ones(32, dtype))
    assert (type(y), y.dtype, y.tolist()) == (np.ndarray, dtype, [32, 32, 32])


def test_c6_any_view_of_x(device):
    linear = anyfp4.Linear(random_weight(8, 16)[0], device=device)
    pool = torch.randn(4096).to(device, torch.float16)
    for view in (
        pool.as_strided((9, 16), (40, 1)),
        pool.as_strided((9, 16), (19, 1)),
        pool[1:145].view(9, 16),
        pool[:144].view(16, 9).T,
        pool[:16].expand(9, 16),
        pool.as_strided((3, 4, 16), (200, 24, 1)),
        pool[:0].view(0, 16),
    ):
        assert torch.equal(linear(view), linear(view.clone(memory_format=torch.contiguous_format)))


def test_numpy_views():
    linear = anyfp4.Linear(random_weight(8, 16)[0], device="cpu")
    x = np.random.default_rng(0).random((6, 32), np.float32)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, 16, offset=1)
    for view in (x[::-1, :16], x[:, ::2], x[::2, 16:], unaligned):
        np.testing.assert_array_equal(linear(view), linear(view.copy()))


def test_out_and_workspace_are_used(device):
    moe = tagged(2, device)
    wide = torch.zeros(3, 40, dtype=torch.bfloat16, device=device)
    workspace = torch.empty(moe.workspace_bytes(3, 1), dtype=torch.uint8, device=device)
    ids = torch.ones(3, 1, dtype=torch.int32, device=device)
    arguments = (torch.ones_like(wide[:, :16]), ids, ids.half())
    out = wide[:, 5:21]
    assert moe(*arguments, out=out, workspace=workspace) is out
    assert wide.tolist() == 3 * [5 * [0] + 16 * [8192] + 19 * [0]]
    needed = moe._storage.native().call_workspace_bytes(3, 0, Routing(), None)  # 0 is BF16.
    assert moe(*arguments, out=out, workspace=workspace[:needed]) is out
    with pytest.raises(ValueError, match="this call needs"):
        moe(*arguments, workspace=workspace[: needed - 1])


def test_expert_map_on_the_layer_or_the_call(device):
    x = torch.ones(1, 16, dtype=torch.bfloat16, device=device)
    routing = torch.tensor([[3, 0]], device=device), torch.tensor([[1, torch.nan]], device=device)
    moe = tagged(2, device, expert_map=[-1, -1, 0, 1])
    assert moe(x, *routing).unique().tolist() == [8192]
    for dtype in (torch.int32, torch.int64):
        table = torch.tensor([-1, -1, 1, 0], dtype=dtype, device=device)
        assert moe(x, *routing, expert_map=table).unique().tolist() == [4096]


@pytest.mark.parametrize("leading", [(), (0,), (1,), (2, 3)])
def test_the_usual_call_gives_the_bits_of_the_general_one(device, monkeypatch, leading):
    x = torch.randn(*leading, 16, dtype=torch.bfloat16, device=device)
    routing = torch.randint(4, (*leading, 2), device=device), torch.rand(*leading, 2, device=device)
    calls = [
        (anyfp4.Linear(random_weight(24, 16)[0], device=device), [x]),
        (tagged(2, device, expert_map=[1, -1, 0, 1]), [x, *routing]),
    ]
    for layer, arguments in calls:
        expected = layer(*arguments, out=x.new_empty(*leading, layer.outputs))
        if layer.experts:
            layer._expert_map = torch.as_tensor(layer._expert_map)
        monkeypatch.setattr(layer, "_run", None)
        assert torch.equal(layer(*arguments), expected)


def test_a_torch_without_dlpacks_c_functions_takes_the_general_call(device, monkeypatch):
    x, weight = torch.randn(3, 16, dtype=torch.bfloat16, device=device), random_weight(24, 16)[0]
    expected = anyfp4.Linear(weight, device=device)(x)
    monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__")
    layer = anyfp4.Linear(weight, device=device)
    assert layer._storage.eager.linear(x) is None
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize(
    ("index", "change", "cause"),
    [
        (0, lambda x: x[:, :8].contiguous(), r"x must be \[..., 16\]"),
        (0, lambda x: x[0, 0], r"x must be \[..., 16\]"),
        (0, lambda x: x.int(), "x must be bfloat16"),
        (0, lambda x: x.double(), "x must be bfloat16"),
        (0, lambda x: x[:1], "must both be"),
        (0, lambda x: x[None], "must both be"),
        (0, lambda x: None, "x must be a torch tensor"),
        (1, lambda ids: ids.float(), "int32 or int64"),
        (1, lambda ids: ids.to("meta"), "expert_ids is on meta"),
        (2, lambda weights: weights.long(), "expert_weights must be bfloat16"),
        (2, lambda weights: weights.view(1, 2), "must both be"),
    ],
)
def test_a_call_that_is_nearly_usual_is_still_refused(device, index, change, cause):
    x = torch.ones(2, 16, dtype=torch.bfloat16, device=device)
    arguments = [x, x[:, :1].int(), x[:, :1].float()]
    arguments[index] = change(arguments[index])
    with pytest.raises((TypeError, ValueError), match=cause):
        tagged(2, device)(*arguments)


def test_the_first_call_can_be_captured_on_torchs_stream(gpu):
    moe = tagged(8, None)
    x = torch.ones(5, 16, dtype=torch.bfloat16, device=gpu)
    ids = torch.zeros(5, 1, dtype=torch.int64, device=gpu)
    weights = torch.ones(5, 1, device=gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = moe(x, ids, weights)
    ids.fill_(7)
    graph.replay()
    assert y.unique().tolist() == [8 * 4096]


def test_plans_explain_themselves_and_can_be_forced(device):
    moe = tagged(4, device, precision="a8")
    plan = moe.plan(tokens=64, top_k=2)
    assert (plan.precision, plan.allowed_precision) == ("a16", "a8")  # FP8 loses at this size
    assert plan.workspace_bytes == moe.workspace_bytes(64, 2)
    assert plan.kernel in str(plan) and "runs at 16 bits" in str(plan)
    for kernel, reason in plan.rejected.items():
        assert f"not {kernel}: {reason}" in str(plan)
        if kernel == "sm80_per_slot":
            with pytest.raises(ValueError, match=reason):
                moe.plan(64, 2, kernel=kernel)
        elif kernel.startswith("sm90") and "experts" not in kernel and plan.image == "sm_90":
            forced = moe.plan(64, 2, dtype=torch.float16, kernel=kernel).kernel
            assert forced.startswith("sm90_fp8_experts" if "fp8" in kernel else "sm90_experts")
        elif kernel.startswith("sm80") or (kernel.startswith("sm90") and plan.image == "sm_90"):
            assert moe.plan(64, 2, dtype=torch.float16, kernel=kernel).kernel == kernel


def test_a_missing_gpu_is_an_error():
    with pytest.raises((RuntimeError, ValueError), match="cuda:99"):
        anyfp4.Linear(ones(1, 16), device="cuda:99")


def test_fp32_is_for_the_cpu(gpu):
    with pytest.raises(ValueError, match="not FP32"):
        anyfp4.Linear(ones(1, 16))(torch.ones(16, device=gpu))


CODES, SCALES = np.zeros((4, 16), np.uint8), np.zeros((4, 2), np.uint8)
X = np.ones((2, 16), np.float32)
IDS, WEIGHTS = np.zeros((2, 1), np.int32), np.ones((2, 1), np.float32)


def linear(**options):
    return anyfp4.Linear(ones(16, 16), **({"device": "cpu"} | options))


@pytest.mark.parametrize(
    ("error", "cause", "action"),
    [
        (ValueError, "unknown format", lambda: anyfp4.Weight("fp4", CODES, SCALES)),
        (ValueError, "each 32 columns", lambda: anyfp4.Weight("mxfp4", CODES, SCALES)),
        (ValueError, "columns", lambda: anyfp4.Weight("nvfp4", CODES, SCALES[:3])),
        (ValueError, r"\[N, K/2\]", lambda: anyfp4.Weight("nvfp4", CODES[0], SCALES[0])),
        (TypeError, "not float32", lambda: anyfp4.Weight("nvfp4", CODES, SCALES.astype("f"))),
        (TypeError, "not list", lambda: anyfp4.Weight("nvfp4", CODES.tolist(), SCALES)),
        (ValueError, "positive", lambda: anyfp4.Weight("nvfp4", CODES, SCALES, -1)),
        (ValueError, "global_scale", lambda: anyfp4.Weight("nvfp4", CODES, SCALES, [1, 2])),
        (ValueError, "bias", lambda: anyfp4.Weight("nvfp4", CODES, SCALES, bias=np.ones(3))),
        (TypeError, "Weight", lambda: anyfp4.Linear(CODES)),
        (ValueError, "one matrix", lambda: anyfp4.Linear(ones(2, 16, 16))),
        (ValueError, "inputs", lambda: anyfp4.Linear([ones(1, 16), ones(1, 32)])),
        (ValueError, "unknown precision", lambda: linear(precision="fp8")),
        (ValueError, "unknown device", lambda: linear(device="tpu")),
        (ValueError, r"\[..., 16\]", lambda: linear()(X[:, :8])),
        (TypeError, "not float64", lambda: linear()(X.astype("d"))),
        (TypeError, "not >f4", lambda: linear()(X.astype(">f4"))),
        (ValueError, "on meta", lambda: linear()(torch.ones(16, device="meta"))),
        (TypeError, "out must be", lambda: linear()(X, out=X.astype("e"))),
        (ValueError, "overlap", lambda: linear()(X, out=X)),
        (ValueError, "read-only", lambda: linear()(X, out=np.broadcast_to(X.copy(), X.shape))),
        (ValueError, "contiguous", lambda: linear()(X, out=np.ones((16, 2), "f").T)),
        (ValueError, "needs a gate", lambda: anyfp4.MoE(up=ones(16, 16), down=ones(16, 16))),
        (ValueError, "must be 16x32", lambda: anyfp4.MoE(*3 * [ones(32, 16)])),
        (ValueError, "has no limit", lambda: tagged(1, "cpu", limit=7)),
        (ValueError, "names expert 2", lambda: tagged(2, "cpu", expert_map=[2])),
        (ValueError, "top_k", lambda: tagged(1, "cpu")(X, IDS[:1], WEIGHTS[:1])),
        (TypeError, "int32 or int64", lambda: tagged(1, "cpu")(X, WEIGHTS, WEIGHTS)),
    ],
)
def test_bad_arguments(error, cause, action):
    with pytest.raises(error, match=cause):
        action()


def test_importing_and_running_need_no_torch():
    script = """
import sys
sys.modules["torch"] = None
import anyfp4, numpy as np
w = anyfp4.Weight("mxfp4", np.full((1, 16), 0x22, np.uint8), np.full((1, 1), 127, np.uint8))
print(anyfp4.Linear(w, device="cpu")(np.ones(32, np.float16)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[32.]\n"


def test_a_batch_invariant_layer_gives_a_token_the_same_bits(device):
    weight, _ = random_weight(200, 1024, device=device)
    made = anyfp4.Linear(weight, "a4", device, batch_invariant=True)
    x = torch.randn(
        100, 1024, device=device, dtype=torch.float32 if device == "cpu" else torch.half
    )
    for layer in (made, pickle.loads(pickle.dumps(made))):
        assert torch.equal(torch.cat([layer(own) for own in x.split([1, 2, 30, 67])]), made(x))


def test_an_atomic_sum_is_kept_by_copies_and_named_in_the_plan(device):
    made = tagged(4, device, atomic_sum=True)
    ids = torch.randint(4, (1000, 2), device=device)
    x = torch.ones(1000, 16, dtype=torch.bfloat16, device=device)
    for moe in (made, pickle.loads(pickle.dumps(made))):
        y = moe(x, ids, torch.ones(1000, 2, device=device))
        assert (y == 4096 * (ids + 1).sum(1, keepdim=True)).all()
        notes = str(moe.plan(1000, 2).notes)
        assert "an order that varies" in notes or "an atomic sum is allowed, but" in notes
    assert "atomic" not in str(tagged(4, device).plan(1000, 2).notes)


def test_a_workspace_limit_runs_a_batch_in_pieces(device):
    limit = tagged(4, device).workspace_bytes(40, 2)
    moe = tagged(4, device, workspace_limit=limit)
    assert moe.workspace_bytes(100, 2) == limit > moe.workspace_bytes(10, 2)
    assert "pieces of 34 token(s)" in str(moe.plan(100, 2))
    ids = torch.randint(4, (100, 2), device=device)
    x = torch.ones(100, 16, dtype=torch.bfloat16, device=device)
    y = moe(x, ids, torch.ones(100, 2, device=device))
    assert (y == 4096 * (ids + 1).sum(1, keepdim=True)).all()

    with pytest.raises(ValueError, match="workspace_limit is 64 bytes, but one token needs"):
        tagged(4, device, workspace_limit=64)(x, ids, torch.ones(100, 2, device=device))
    with pytest.raises(ValueError, match="must be positive"):
        tagged(4, device, workspace_limit=0)
