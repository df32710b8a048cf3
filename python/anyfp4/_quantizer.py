"""Our side of transformers' quantizer interface.

FP4 layers are packed straight from the checkpoint's files while the model is still a skeleton, so
transformers never sees their tensors. It is handed the rest, and opens no file of weights itself.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from . import _fp8, nn
from ._native import CheckpointError
from ._program import admitted
from ._tensors import dequantized
from .checkpoint import Checkpoint


@dataclass
class Opened:
    checkpoint: Checkpoint
    tensors: dict[str, torch.Tensor]  # what transformers will load


# transformers copies and prints a config, so that can't carry it to the quantizer.
OPENED: ContextVar[Opened] = ContextVar("opened")


class AnyFp4Config(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, folder: str, device: str, precision: str | None, **_: object) -> None:
        self.quant_method = "anyfp4"
        self.folder, self.device, self.precision = folder, device, precision


def require_shape(folder: Path, name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if list(found) != list(expected):
        raise CheckpointError(
            f"{folder}: {name}: it is {list(found)}, but config.json makes it {list(expected)}"
        )


def _cast_output(dtype: torch.dtype, _module: Any, _inputs: Any, output: Any) -> torch.Tensor:
    return output.to(dtype)


def keep_activations_in(model: Any, dtype: torch.dtype) -> None:
    """transformers holds some of DeepSeek-V4 in FP32, and then multiplies that by 16-bit layers."""
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.to(dtype)
        elif type(module).__name__ == "DeepseekV4RMSNorm":
            module.register_forward_hook(partial(_cast_output, dtype))


class Llama4Moe(torch.nn.Module):  # type: ignore[misc]
    """transformers gives every Llama-4 expert every token, so its experts take no routing."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.router, self.shared_expert = block.router, block.shared_expert
        self.experts = block.experts
        self.top_k = block.top_k

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        ids = logits.topk(self.top_k).indices
        return self.shared_expert(x) + self.experts(x, ids, scores.gather(1, ids)), logits


class Places:
    """Where in a model each of a checkpoint's layers goes. transformers renames some."""

    def __init__(self, model: Any) -> None:
        conversions = get_model_conversion_mapping(model)
        self._renamings = [own for own in conversions if isinstance(own, WeightRenaming)]
        self._converters = [own for own in conversions if isinstance(own, WeightConverter)]
        self._prefix = model.base_model_prefix
        self.tensors = model.state_dict()

    def of(self, layer: str) -> str | None:
        """None for a part that the model leaves out, such as multi-token prediction."""
        key = layer + (".down_proj" if layer.endswith(".experts") else ".weight")
        renamed, _ = rename_source_key(
            key, self._renamings, self._converters, self._prefix, self.tensors
        )
        return next((own.rpartition(".")[0] for own in (renamed, key) if own in self.tensors), None)


class AnyFp4Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = False
    is_compileable = True

    def __init__(self, quantization_config: AnyFp4Config, **_: object) -> None:
        # What transformers loads isn't quantized, and only so does it give all of it the dtype.
        super().__init__(quantization_config, pre_quantized=False)
        self._folder = Path(quantization_config.folder)
        self._ours: dict[str, nn.Linear | nn.MoE] = {}

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: object) -> None:
        checkpoint, tensors = OPENED.get().checkpoint, OPENED.get().tensors
        matrices = {own["name"]: own for own in checkpoint.contents["matrices"]}
        places = Places(model)
        for name, layer in checkpoint.layers.items():
            place = places.of(name)
            if place is None or layer["format"] in ("BF16", "F16", "F32", "I64"):
                continue
            old = model.get_submodule(place)
            if layer["op"] == "moe":
                self._replace_experts(model, place, checkpoint, layer)
            elif layer["op"] == "linear" and type(old) is torch.nn.Linear:
                self._replace_linear(model, place, checkpoint, layer)
            elif layer["op"] == "linear":
                own = dequantized(checkpoint, matrices[name])
                tensors |= {key: values.to(old.weight.dtype) for key, values in own}
            elif layer["format"] == "F8_E4M3" and not name.endswith(".experts"):
                weight = _fp8.dequantize(self._folder, name, tensors)
                tensors[f"{name}.weight"] = weight.to(old.weight.dtype)
            else:
                raise self._error(name, f"such a layer can't be loaded from {layer['format']}")
        self._shapes = {key: value.shape for key, value in model.state_dict().items()}
        # Those of a quantized KV cache, and of FP8 activations, are of no use here.
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            r"\.([kv]|input|output)_scale$",
            r"\.[kv]_bias$",
        }

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        # Beside a quantizer, transformers 5.17 takes tensors of any shape.
        for key, value in model.state_dict().items():
            require_shape(self._folder, key, value.shape, self._shapes[key])
        if model.config.model_type == "deepseek_v4":
            keep_activations_in(model, model.get_input_embeddings().weight.dtype)
        while self._ours:
            model.set_submodule(*self._ours.popitem())

    def _replace_linear(
        self, model: Any, place: str, checkpoint: Checkpoint, layer: dict[str, Any]
    ) -> None:
        old, name = model.get_submodule(place), layer["name"]
        require_shape(self._folder, name, [layer["outputs"], layer["inputs"]], old.weight.shape)
        self._require_bias(old.bias, checkpoint, name)
        make = partial(checkpoint.linear, name, *self._options())
        self._hold(model, place, nn.Linear(admitted(make, top_k=1)))

    def _replace_experts(
        self, model: Any, place: str, checkpoint: Checkpoint, layer: dict[str, Any]
    ) -> None:
        old, name = model.get_submodule(place), layer["name"]
        shape = [layer["experts"], layer["outputs"], layer["intermediate"]]
        llama4 = type(old).__name__ == "Llama4TextExperts"
        transposed = llama4 or getattr(old, "is_transposed", False)
        require_shape(
            self._folder, name, shape, (old.down_proj.mT if transposed else old.down_proj).shape
        )
        first = next(own for own in checkpoint.contents["matrices"] if own.get("layer") == name)
        self._require_bias(getattr(old, "down_proj_bias", None), checkpoint, first["name"])
        make = partial(checkpoint.moe, name, *self._options())
        self._hold(model, place, nn.MoE(admitted(make, layer["top_k"])))
        if llama4:
            block = place.rpartition(".")[0]
            model.set_submodule(block, Llama4Moe(model.get_submodule(block)))

    def _require_bias(self, wanted: object, checkpoint: Checkpoint, name: str) -> None:
        if wanted is not None and checkpoint.weight(name).bias is None:
            raise self._error(name, "its bias is missing, though config.json gives it one")

    def _options(self) -> tuple[str | None, str]:
        return self.quantization_config.precision, self.quantization_config.device

    def _hold(self, model: Any, place: str, module: nn.Linear | nn.MoE) -> None:
        """transformers would unpack it to list the model's tensors, and empty its buffers."""
        self._ours[place] = module
        model.set_submodule(place, torch.nn.Module())

    def _error(self, name: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{self._folder}: {name}: {cause}")


register_quantization_config("anyfp4")(AnyFp4Config)
register_quantizer("anyfp4")(AnyFp4Quantizer)
