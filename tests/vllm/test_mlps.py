"""A dense MLP's activation moves into our layer, wherever that leaves its result as it was."""

import cases
import engine
import pytest
import torch
from anyfp4._vllm import mlps
from checkpoints import expect_from_pretrained
from vllm.model_executor.layers.activation import GeluAndMul, MulAndSilu, SiluAndMul


def _width(llm):
    (layer,) = (own for name, own in engine.our_layers(llm).items() if "gate_up_proj" in name)
    return engine.log_probabilities(llm)[0], layer.outputs


@pytest.mark.parametrize(("options", "parts"), [({}, 1), ({"enable_lora": True}, 2)])
def test_a_model_gives_the_same_result(options, parts):
    folder = cases.FIXTURES / cases.COMPRESSED
    rows, outputs = engine.run(folder, job=_width, **options)
    expect_from_pretrained(folder, rows)
    assert outputs == parts * cases.read_config(folder)["intermediate_size"]


def _mlp(forward, kind=SiluAndMul, **attributes):
    activation = kind.__new__(kind)  # Its constructor needs an engine.
    torch.nn.Module.__init__(activation)
    vars(activation).update(attributes)
    mlp = type("Mlp", (torch.nn.Module,), {"forward": forward})()
    mlp.gate_up_proj, mlp.act_fn = torch.nn.Module(), activation
    return mlp


def plain(self, x):
    y, _ = self.gate_up_proj(x)
    return self.act_fn(y)


def scales_the_gate(self, x):
    y, _ = self.gate_up_proj(x)
    y[:, :8] *= 2
    return self.act_fn(y)


def scales_it_unseen(self, x):
    y, _ = self.gate_up_proj(x)
    y.mul_(2)
    return self.act_fn(y)


def adds_the_bias(self, x):
    y, bias = self.gate_up_proj(x)
    return self.act_fn(y + bias)


def has_two_paths(self, x):
    return plain(self, x) if x.shape[0] > 4 else self.gate_up_proj(x)[0]


def activates_twice(self, x):
    return plain(self, x) + self.act_fn(x)


@pytest.mark.parametrize(
    ("mlp", "expected"),
    [
        (_mlp(plain), "swiglu"),
        (_mlp(plain, GeluAndMul, approximate="tanh"), "geglu"),
        (_mlp(plain, GeluAndMul, approximate="none"), None),
        (_mlp(plain, MulAndSilu), None),
        (_mlp(scales_the_gate), None),
        (_mlp(scales_it_unseen), None),
        (_mlp(adds_the_bias), None),
        (_mlp(has_two_paths), None),
        (_mlp(activates_twice), None),
    ],
)
def test_only_a_plain_mlp_gives_up_its_activation(mlp, expected):
    assert mlps.take_activation(mlp.gate_up_proj) == expected
    assert (type(mlp.act_fn) is torch.nn.Identity) == (expected is not None)
