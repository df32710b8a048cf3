"""DeepSeek-V4. vLLM's CPU kernels for it need AVX-512, so this runs its MoE block alone."""

import shutil
import subprocess
from functools import partial

import anyfp4
import engine
import pytest
import torch
from anyfp4._program import PROGRAM
from checkpoints import edited
from tiny_models import read_config, read_tensors, write_16_bit, write_deepseek_v4, write_model
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.router import cpu_router

# transformers saves these tensors, and its kinds of layer, under other names than DeepSeek did.
NAMES = {"embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}


def _published_names(tensors):
    for key in list(tensors):
        name = key.removeprefix("model.")
        for old, new in NAMES.items():
            name = name.replace(old, new)
        tensors[name] = tensors.pop(key)


def _published_keys(config):
    del config["mlp_layer_types"], config["layer_types"]
    config |= {"compress_ratios": [0, 0], "num_hash_layers": 0, "topk_method": "noaux_tc"}


def _checkpoint(folder, format):
    keys = {"swiglu_limit": 0.5, "layer_types": 2 * ["sliding_attention"]}
    plain = write_16_bit(folder / "plain", "deepseek-v4", moe_intermediate_size=96, **keys)
    ours = folder / format
    options = ["--format", format, "--only", "*.experts.*"]
    subprocess.run([PROGRAM, "quantize", plain, ours, *options], check=True)
    if format == "mxfp4":
        return write_deepseek_v4(folder / "official", plain, ours, fp8=())
    # Model Optimizer's export keeps the original's declaration, and has its own in the side file.
    section = {"quant_method": "fp8", "activation_scheme": "dynamic", "moe_quant_algo": "NVFP4"}
    config = read_config(ours) | {"expert_dtype": "fp4", "quantization_config": section}
    return write_model(ours, read_tensors(ours), config)


def _route(router_logits, top_k, e_score_correction_bias, routed_scaling_factor, **_):
    """On a CPU, vLLM's needs AVX-512."""
    scores = torch.nn.functional.softplus(router_logits).sqrt()
    ids = (scores + e_score_correction_bias).topk(top_k).indices
    weights = scores.gather(1, ids)
    return routed_scaling_factor * weights / weights.sum(1, True), ids.int()


def _block(x, llm):
    cpu_router._sqrtsoftplus_bias_topk = _route
    config = llm.llm_engine.vllm_config
    block = dict(engine.modules_of(llm))["model.layers.1.ffn"]
    with torch.inference_mode(), set_current_vllm_config(config):
        for module in list(block.modules()):
            if method := getattr(module, "quant_method", None):
                method.process_weights_after_loading(module)
        with set_forward_context(None, config, num_tokens=len(x)):
            return block(torch.tensor(x)).tolist(), list(engine.our_layers(llm))


@pytest.mark.parametrize(("format", "ranks"), [("mxfp4", 2), ("nvfp4", 1)])
def test_its_experts_match_from_pretrained(tmp_path, format, ranks):
    folder = _checkpoint(tmp_path, format)
    model = anyfp4.from_pretrained(folder, "cpu", dtype=torch.float32)
    x = torch.randn(9, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    expected = model.model.layers[1].mlp(x[None])[0]
    published = edited(folder, tmp_path / "published", _published_names, _published_keys)
    for side_file in folder.glob("hf_quant_config.json"):
        shutil.copy(side_file, published)
    y, layers = engine.run(published, job=partial(_block, x.tolist()), prepared=False, ranks=ranks)
    assert layers == ["model.layers.1.ffn.experts.routed_experts.anyfp4"]
    # The bound of test_pretrained.py.
    tolerance = 64 * 8 * 2**-24 * expected.square().mean().sqrt()
    torch.testing.assert_close(torch.tensor(y), expected, rtol=0, atol=tolerance)
