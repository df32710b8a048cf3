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
    assert isinstance(mlp.act_fn, torch.nn.Identity) == (expected is not None)


def whole(self, x):
    return self.down_proj(plain(self, x))[0]


def gated_by_its_input(self, x):
    return whole(self, x) * self.expert_gate(x)[0].sigmoid()


def changed_in_place(self, x):
    y = whole(self, x)
    y.mul_(2)
    return y


def told_to_do_more(self, x):
    return self.down_proj(plain(self, x), scale=2)[0]


def leaves_the_bias_to_its_caller(self, x):
    return self.down_proj(plain(self, x))


@pytest.mark.parametrize(
    "forward",
    [whole, gated_by_its_input, changed_in_place, told_to_do_more, leaves_the_bias_to_its_caller],
)
def test_only_a_plain_mlp_gives_up_its_layers(forward):
    mlp = _mlp(forward)
    mlp.down_proj, mlp.expert_gate = torch.nn.Module(), torch.nn.Module()
    assert mlps.take_activation(mlp.gate_up_proj) == "swiglu"
    parts = (mlp.gate_up_proj, mlp.down_proj, "swiglu")
    assert mlps.parts_of(mlp) == (parts if forward is whole else None)
