"""Our side of transformers' quantizer interface.

transformers loads a model's other tensors, which it is handed, and opens no file of weights itself.
FP4 layers are then packed straight from the checkpoint's files, each on its own device.
"""

import copy
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .modules import Experts, Linear
from .saving import Record
from .surgery import Surgery

# transformers copies and prints a config, so that can't carry it to the quantizer.
SURGERY: ContextVar[Surgery] = ContextVar("surgery")


class AnyFp4Config(QuantizationConfigMixin):  # type: ignore[misc]
    """It is saved as what the checkpoint declared, which other engines know too."""

    def __init__(self, declaration: dict[str, Any] | None, **_: object) -> None:
        self.quant_method = "anyfp4"
        self.declaration = declaration

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.declaration or {})


def _count_parameters(
    model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    count: int = model.num_parameters(only_trainable, exclude_embeddings)
    for module in () if only_trainable else model.modules():
        if isinstance(module, Linear | Experts):
            for info in module.layer._storage.weight_infos():
                count += max(module.layer.experts, 1) * info.rows * (info.columns + info.has_bias)
    return count


class AnyFp4Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True  # through adapters
    is_compileable = True

    def __init__(self, quantization_config: AnyFp4Config, **_: object) -> None:
        # What transformers loads isn't quantized, and only so does it give all of it the dtype.
        super().__init__(quantization_config, pre_quantized=False)
        self._record = Record()

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *_: object, device_map: Any = None, **__: object) -> None:
        """It is called with the map that was given, and again with one that was worked out."""
        if isinstance(device_map, dict) and (surgery := SURGERY.get(None)):
            surgery.place_by(device_map)

    def _process_model_before_weight_loading(
        self, model: Any, device_map: Any = None, **_: object
    ) -> None:
        SURGERY.get().prepare(model, self._record)
        if isinstance(device_map, str):
            SURGERY.get().show_sizes()

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        SURGERY.get().finish(model)
        self._record.conversions, model._weight_conversions = model._weight_conversions, []
        if self.quantization_config.declaration is None:
            del model.config.quantization_config
        # The copy shares the model's modules. With the model itself here, `del model` would free
        # nothing until the next garbage collection.
        model.num_parameters = partial(_count_parameters, copy.copy(model))

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], Any]:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
            return {name: own.detach() for name, own in model.named_parameters()}, {}
        return self._record.tensors_of(model), {}


register_quantization_config("anyfp4")(AnyFp4Config)
register_quantizer("anyfp4")(AnyFp4Quantizer)
