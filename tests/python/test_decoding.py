"""Decoding from a graph gives what decoding without one does."""

from types import SimpleNamespace

import anyfp4
import pytest
import torch
from anyfp4._transformers import attention, decoding, mlps, norms
from conftest import FIXTURES
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

DENSE, SPARSE = FIXTURES / "qwen3-modelopt-w4a16-nvfp4", FIXTURES / "qwen3moe-modelopt-nvfp4"
STEPS = 12


class Recording(TorchDispatchMode):
    """A CUDA graph for the CPU: it repeats ops on the same tensors, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.ops, self.has_run = [], True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append((op, args, kwargs or {}, op(*args, **kwargs or {})))
        return self.ops[-1][-1]

    def replay(self):
        for op, args, kwargs, result in () if self.has_run else self.ops:
            fresh = op(*args, **kwargs)
            for old, new in zip(*map(pytree.tree_leaves, (result, fresh)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        self.has_run = False


@pytest.fixture
def captures(monkeypatch):
    def capture(step, device):
        made.append(device)
        if device.type == "cuda":
            return real(step, device)
        with Recording() as recording:
            return recording.replay, step()

    made, real = [], decoding._capture
    monkeypatch.setattr(decoding, "_capture", capture)
    return made


def logits_of(model, prompt, **options):
    ids = torch.arange(3, 3 + prompt, device=model.device)[None]
    asked = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    output = model.generate(ids, max_new_tokens=STEPS, do_sample=False, **asked, **options)
    return torch.stack(output.logits)


def expect_the_same_bits(model, prompt):
    expected = logits_of(model, prompt, cache_implementation="static", disable_compile=True)
    options = decoding.graph_options(model, prompt + STEPS)
    assert options and torch.equal(logits_of(model, prompt, **options), expected)


@pytest.mark.parametrize("folder", [DENSE, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize("prompt", [1, 5])
def test_steps_come_from_one_graph(captures, device, folder, prompt):
    expect_the_same_bits(anyfp4.from_pretrained(folder, device), prompt)
    assert len(captures) == 1


@pytest.mark.parametrize("kind", ["gpt2", "opt"])
def test_a_model_that_would_make_its_own_mask_on_the_host_is_captured(captures, kind):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes))
    expect_the_same_bits(model.eval(), 5)
    assert len(captures) == 1


def test_a_model_that_asks_the_host_is_not_captured(captures, device):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    expect_the_same_bits(anyfp4.from_pretrained(DENSE, device, rope_parameters=rope), 5)
    assert not captures


def test_what_a_static_cache_does_not_suit_is_left_alone():
    window = {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["sliding_attention"]}
    assert decoding.graph_options(anyfp4.from_pretrained(DENSE, "cpu", **window), 20) == {}
    assert decoding.graph_options(anyfp4.from_pretrained(DENSE, "cpu"), 10**6) == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_fused_norms_round_as_transformers_own_do(device, dtype):
    torch.manual_seed(0)
    norm = LlamaRMSNorm(4096).to(device, dtype).requires_grad_(False)
    norm.weight.normal_()
    inputs = [torch.randn(3, 2, 4096, device=device).to(own) for own in (dtype, torch.float32)]
    expected = [norm(x) for x in inputs]
    norms.fuse_norms(norm)
    assert "forward" in vars(norm)
    for x, own in zip(inputs, expected, strict=True):
        # Two roundings may each go the other way. FP16's subnormals are 2**-24 apart.
        torch.testing.assert_close(norm(x), own, rtol=4 * torch.finfo(x.dtype).eps, atol=2**-22)


@pytest.mark.parametrize(
    "formula",
    [
        lambda plain, x: plain(x) + plain(x) / 2,
        lambda plain, x: plain(x - x.mean()),
        lambda plain, x: plain(2 * x),
        lambda plain, x: plain(x).double(),
    ],
    ids=["offset", "centred", "epsilon", "dtype"],
)
def test_a_norm_with_another_formula_is_left_alone(formula):
    class OtherRMSNorm(LlamaRMSNorm):
        def forward(self, x):
            return formula(super().forward, x)

    norms.fuse_norms(norm := OtherRMSNorm(64).bfloat16())
    assert "forward" not in vars(norm)


def test_a_graph_holds_fused_norms(captures, device):
    norms.fuse_norms(model := anyfp4.from_pretrained(DENSE, device))
    assert "forward" in vars(model.model.norm)
    expect_the_same_bits(model, 5)
    assert len(captures) == 1


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_shared_heads_attend_as_copied_ones_do(device, groups):
    torch.manual_seed(0)
    query = torch.randn(2, 6, 1, 32, device=device)
    key, value = (torch.randn(2, groups, 21, width, device=device) for width in (32, 16))
    module = SimpleNamespace(training=False)
    with attention.shared_heads():
        attend = ALL_ATTENTION_FUNCTIONS["sdpa"]
        for lengths in ([3, 21], [20, 1]):
            mask = (torch.arange(21) < torch.tensor(lengths).view(2, 1, 1, 1)).to(device)
            out, _ = attend(module, query, key, value, mask, scaling=0.3, dropout=0.0)
            keys, values = (own.double().repeat_interleave(6 // groups, 1) for own in (key, value))
            scores = (0.3 * query.double() @ keys.mT).masked_fill(~mask, -torch.inf)
            # FP32 sums of 32 terms near 1 move a score by up to 2**-17, and the values reach 4.
            expected = (scores.softmax(-1) @ values).transpose(1, 2)
            torch.testing.assert_close(out.double(), expected, rtol=0, atol=2**-14)
    assert ALL_ATTENTION_FUNCTIONS["sdpa"] is not attend


def test_attention_with_an_unknown_option_stays_transformers_own():
    attend = attention._Attention(lambda *_, **options: options)
    arrays = 3 * [torch.ones(1, 2, 1, 8)]
    mask = torch.ones(1, 1, 1, 1, dtype=torch.bool)
    assert attend(SimpleNamespace(training=False), *arrays, mask, softcap=30.0) == {"softcap": 30.0}


def test_a_graph_holds_shared_heads(captures, device, monkeypatch):
    masks, bias_of = [], attention._Attention._bias_of
    monkeypatch.setattr(
        attention._Attention, "_bias_of", lambda *given: masks.append(given[1]) or bias_of(*given)
    )
    with attention.shared_heads():
        expect_the_same_bits(anyfp4.from_pretrained(DENSE, device), 5)
    assert len(captures) == 1 and masks


@pytest.mark.parametrize("name", ["silu", "gelu_pytorch_tanh"])
def test_a_fused_mlp_follows_its_model(device, name):
    torch.manual_seed(0)
    mlp = anyfp4.from_pretrained(DENSE, device, hidden_act=name).model.layers[0].mlp
    gate, up = (own.weight.double() for own in (mlp.gate_proj, mlp.up_proj))
    x = torch.randn(3, gate.shape[1], device=device).bfloat16()
    mlps.fuse_mlps(mlp)
    hidden = mlp.gate_up_proj(x)
    assert torch.equal(mlp(x), mlp.down_proj(hidden)) and not hasattr(mlp, "gate_proj")
    gates, ups = x.double() @ gate.T, x.double() @ up.T
    expected = mlp.act_fn(gates) * ups
    # `weight` and the output are rounded to BF16, and neither activation is steeper than 1.13.
    gate_error, up_error = (2**-8 * x.double().abs() @ own.abs().T for own in (gate, up))
    bound = 1.13 * gate_error * (ups.abs() + up_error) + gates.abs() * up_error
    assert ((hidden - expected).abs() <= bound + 2**-8 * expected.abs()).all()


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda m, x: m.act_fn(m.gate_proj(x)) * m.up_proj(x), "swiglu"),
        (lambda m, x: torch.nn.GELU("tanh")(m.gate_proj(x)) * m.up_proj(x), "geglu"),
        (lambda m, x: torch.nn.GELU()(m.gate_proj(x)) * m.up_proj(x), None),
        (lambda m, x: m.act_fn(m.up_proj(x)) * m.gate_proj(x), None),
        (lambda m, x: m.act_fn(m.gate_proj(x).clamp(max=1000)) * m.up_proj(x), None),
        (lambda m, x: m.act_fn(m.gate_proj(x) * 1.001) * m.up_proj(x), None),
        (lambda m, x: m.act_fn(m.gate_proj(x)) @ m.up_proj.weight, None),
    ],
)
def test_an_mlp_with_another_formula_is_left_alone(formula, expected):
    class OtherMLP(LlamaMLP):
        def forward(self, x):
            return self.down_proj(formula(self, x))

    config = SimpleNamespace(hidden_size=8, intermediate_size=8, mlp_bias=False, hidden_act="silu")
    assert mlps._activation_of(OtherMLP(config)) == expected
