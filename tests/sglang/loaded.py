"""What SGLang's scheduler loads, for models whose other kernels a CPU lacks."""

import logging
import multiprocessing
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from installed import METADATA
from torch.nn import functional

STUBS = Path(__file__).parent / "stubs"
sys.path += [METADATA.name, str(STUBS)]
runpy.run_path(str(STUBS / "sitecustomize.py"))
# Qwen3.5 looks these up when it is imported.
for name in (
    *("sigmoid_mul", "qk_gemma_rmsnorm", "qk_gemma_rmsnorm_with_gate"),
    "qkvzba_split_reshape_cat_contiguous",
):
    torch.library.define(f"sgl_kernel::fused_{name}_cpu", "() -> ()")

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE  # noqa: E402
from sglang.srt.managers import scheduler  # noqa: E402
from sglang.srt.model_loader.loader import DefaultModelLoader  # noqa: E402
from sglang.srt.models import registry  # noqa: E402, F401 (so that no child imports them again)
from sglang.srt.server_args import PortArgs, ServerArgs  # noqa: E402

ACTIVATIONS = {"silu": functional.silu, "relu2": lambda u: functional.relu(u).square()}


class Loaded(BaseException):
    """Stops the scheduler, past its own handlers."""


def outputs_of_experts(module):
    """Token e goes to expert e."""
    count, config = module.num_local_experts, module.moe_runner_config
    x = torch.randn(count, module.hidden_size, generator=torch.Generator().manual_seed(0))
    if hasattr(module, "anyfp4"):
        return module.anyfp4(x, torch.arange(count)[:, None], torch.ones(count, 1))
    first = torch.einsum("ek,enk->en", x, module.w13_weight)
    gate, up = first.chunk(2, 1) if config.is_gated else (first, 1)
    return torch.einsum("ek,enk->en", ACTIVATIONS[config.activation](gate) * up, module.w2_weight)


def contents_of(model):
    found, ours = {}, []
    for name, module in model.named_modules():
        tensors = module._parameters | vars(module)  # Some derive attributes from their weights.
        if isinstance(module, FusedMoE):
            tensors = {"outputs": outputs_of_experts(module)}
        elif hasattr(module, "anyfp4"):
            tensors["weight"] = module.anyfp4(torch.eye(module.input_size)).T
        ours += [name] * hasattr(module, "anyfp4")
        if "anyfp4" not in name:
            for key, values in tensors.items():
                if isinstance(values, torch.Tensor):
                    found[f"{name}.{key}"] = values.detach().double().numpy()
    return found, ours


def load_here(options):
    stock = DefaultModelLoader.load_model

    def load_and_stop(self, **arguments):
        raise Loaded(stock(self, **arguments))

    DefaultModelLoader.load_model = load_and_stop
    torch.use_deterministic_algorithms(True)  # What no weight fills is then NaN.
    logging.basicConfig(force=True)  # What pytest's handlers gather here is lost.
    scheduler.load_plugins()
    arguments = ServerArgs(**options)
    arguments.resolve_once()
    ranks = scheduler.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
    scheduler.publish(arguments, role="scheduler", ranks=ranks)
    try:
        scheduler.Scheduler(arguments, PortArgs.init_new(arguments))
    except Loaded as stop:
        return contents_of(*stop.args)


def load(folder, **options):
    """Each module's tensors, and the names of the modules that are ours."""
    options |= {"model_path": str(folder), "device": "cpu", "dtype": "float32"}
    options |= {"attention_backend": "torch_native", "skip_tokenizer_init": True}
    options |= {"disable_radix_cache": True, "disable_shared_experts_fusion": True}
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(load_here, options).result()
