"""The checkpoints that the benchmarks of whole models run on."""

import runpy
from pathlib import Path

import anyfp4
import pytest
import torch

BENCH = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "random_models.py"))
SMALL = {"num_hidden_layers": 2, "vocab_size": 64, "hidden_size": 64, "intermediate_size": 32}
SMALL |= {"moe_intermediate_size": 32, "num_attention_heads": 8, "head_dim": 16}


@pytest.mark.parametrize("for_engine", [False, True])
@pytest.mark.parametrize("name", BENCH["MODELS"])
def test_a_random_model_loads_and_runs(tmp_path, name, for_engine):
    BENCH["write_checkpoint"](BENCH["config_of"](name, **SMALL), tmp_path, for_engine)
    model = anyfp4.from_pretrained(tmp_path, "cpu")
    assert model(torch.tensor([[3, 4]])).logits.isfinite().all()
    ours = [own for own in model.modules() if isinstance(own, anyfp4.nn.Linear | anyfp4.nn.MoE)]
    allows_a4 = for_engine and "gpt-oss" not in name
    assert {own.layer.precision for own in ours} == {"a4" if allows_a4 else "a16"}
