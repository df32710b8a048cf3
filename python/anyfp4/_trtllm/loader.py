"""Makes TensorRT-LLM build a 16-bit model, and load it from the library's reader."""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tensorrt_llm._torch.models.checkpoints.hf.checkpoint_loader import HfCheckpointLoader
from tensorrt_llm._torch.models.modeling_auto import AutoModelForCausalLM
from tensorrt_llm._torch.modules.linear import Linear
from tensorrt_llm._torch.moe.fused_moe.configurable_moe import ConfigurableMoE
from tensorrt_llm._torch.pyexecutor.model_loader import ModelLoader

from .._boms import lasting_stand_in
from .._hub import find_folder
from .._source import Source
from . import require_known_release
from .modules import refuse_new_weights
from .options import refuse_what_we_cannot_honour
from .takeover import Takeover

# All that we replace or override, with the parameters that we take it to begin with.
PATCHED = (
    (AutoModelForCausalLM, "from_config", ["config"]),
    (ConfigurableMoE, "forward_impl", ["self", "x", "router_logits"]),
    (HfCheckpointLoader, "load_config", ["self", "checkpoint_dir"]),
    (HfCheckpointLoader, "load_weights", ["self", "checkpoint_dir"]),
    (Linear, "apply_linear", ["self", "input", "bias"]),
    (ModelLoader, "load", ["self", "checkpoint_dir", "checkpoint_loader"]),
    (ModelLoader, "reload", ["self", "model", "weights"]),
)


class Loader(HfCheckpointLoader):  # type: ignore[misc]
    """It is pickled to each worker with the LLM's arguments, and so brings us there."""

    def __init__(self, precision: str | None) -> None:
        super().__init__()
        _install()
        self.precision = precision
        self.source: Source | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Loader, (self.precision,)

    def load_config(self, checkpoint_dir: str, **options: Any) -> Any:
        # That back end leaves routing to the layer, and pads nothing. None of its kernels runs.
        options["moe_backend"] = "CUTLASS"
        return super().load_config(_undeclared(find_folder(checkpoint_dir)), **options)

    def load_weights(self, checkpoint_dir: str, *, model: Any = None, **_: Any) -> Any:
        if self.source is None:
            raise ValueError("anyfp4 doesn't support loading weights apart from their model")
        dtype = model.model_config.pretrained_config.torch_dtype
        return dict(self.source.tensors(dtype or torch.float32))


def _undeclared(folder: Path) -> str:
    """With no declaration, TensorRT-LLM takes none of the paths for its own FP4 kernels."""
    stand_in = Path(lasting_stand_in(folder))
    config = json.loads((stand_in / "config.json").read_bytes())
    for section in (config, config.get("text_config") or {}):
        section.pop("quantization_config", None)
    # They are links, and writing through one would change the user's file.
    for name in ("config.json", "hf_quant_config.json", "dtypes.json"):
        (stand_in / name).unlink(missing_ok=True)
    (stand_in / "config.json").write_text(json.dumps(config))
    return str(stand_in)


def _load(self: Any, stock: Callable[..., Any], checkpoint_dir: str, checkpoint_loader: Any) -> Any:
    if not isinstance(checkpoint_loader, Loader):
        return stock(self, checkpoint_dir, checkpoint_loader)
    source = Source(find_folder(checkpoint_dir))
    refuse_what_we_cannot_honour(self, source)
    takeover, build = Takeover(source), AutoModelForCausalLM.from_config

    def build_and_take(config: Any) -> Any:
        model = build(config)
        takeover.take(model)
        return model

    checkpoint_loader.source = source
    AutoModelForCausalLM.from_config = staticmethod(build_and_take)
    try:
        loaded = stock(self, checkpoint_dir, checkpoint_loader)
    finally:
        checkpoint_loader.source = None
        AutoModelForCausalLM.from_config = staticmethod(build)
    takeover.finish(loaded[0], checkpoint_loader.precision)
    self.reload = refuse_new_weights  # They would never reach the packed ones.
    return loaded


@functools.cache
def _install() -> None:
    require_known_release()
    for owner, name, expected in PATCHED:
        function = getattr(owner, name, None)
        found = list(inspect.signature(function).parameters) if function else []
        if found[: len(expected)] != expected:
            wanted = f"{owner.__name__}.{name}({', '.join(expected)})"
            raise RuntimeError(f"anyfp4 needs {wanted}, which this TensorRT-LLM doesn't have")
    ModelLoader.load = functools.partialmethod(_load, ModelLoader.load)
