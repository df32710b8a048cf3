"""Turns a layer's loaded parameters into our module, and back again for `save_sharded_state`."""

import json
import weakref
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.offloader.base import should_pin_memory
from vllm.utils import torch_utils

from .._engines import most_bits
from .._native import CheckpointError
from .loading import Stored
from .memory import gather

# A sharded state is loaded without the checkpoint, so it keeps what the reader had said, as JSON.
SETTINGS = "anyfp4_settings"
SETTINGS_BYTES = 256


def save_as_loaded(method: Any) -> None:
    """For vLLM's own method for a KV cache's scales, which deletes the parameters that it loads."""
    process = method.process_weights_after_loading

    def remember_and_process(layer: Any) -> None:
        own: dict[str, torch.Tensor] = {}
        layer._save_to_state_dict(own, "", False)  # Latent attention has whole layers below it.
        loaded = {key: values.to("cpu", copy=True) for key, values in own.items()}
        process(layer)
        layer._register_state_dict_hook(
            lambda _, state, prefix, __: state.update({prefix + k: v for k, v in loaded.items()})
        )

    method.process_weights_after_loading = remember_and_process


def _in_host_memory(array: torch.Tensor) -> torch.Tensor:
    """As vLLM offloads a parameter: the GPU reads it there, at an address that doesn't change."""
    host = torch.empty_like(array, device="cpu", pin_memory=should_pin_memory()).copy_(array)
    return torch_utils.get_accelerator_view_from_cpu_tensor(host)


class Packing:
    def __init__(self, *matrices: Stored) -> None:
        self._matrices = matrices
        self._options = matrices[0].options
        self._settings: dict[str, Any] = {}
        self._restored: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def expect_settings(self, layer: Any) -> None:
        if self._options.sharded:
            layer.register_buffer(SETTINGS, torch.zeros(SETTINGS_BYTES, dtype=torch.uint8))

    def pack(self, layer: Any, make: Callable[..., Any] | None, **settings: Any) -> None:
        """`make` takes a layer's options and returns its module, unless this rank has none."""
        first = self._matrices[0]
        for stored in self._matrices if self._options.dummy else ():
            stored.fill_at_random()
        self._settings = settings | {"precision": most_bits(m.precision() for m in self._matrices)}
        try:
            if self._options.sharded:
                self._settings = json.loads(bytes(getattr(layer, SETTINGS).tolist()))
            if make is not None:
                layer.anyfp4 = make(
                    **self._settings
                    | {"precision": self._options.precision or self._settings["precision"]},
                    device=str(first[first.scheme.name_of("scales")].device),
                    batch_invariant=self._options.batch_invariant,
                )
        except CheckpointError:
            raise
        except ValueError as error:
            raise first.error(str(error)) from error
        for stored in self._matrices:
            stored.release()
        if make is not None:
            self._place(layer.anyfp4)
        layer._register_state_dict_hook(self._restore)

    def _place(self, module: Any) -> None:
        packed = module.layer
        if any(stored.is_offloaded() for stored in self._matrices):
            module.layer = packed._on([_in_host_memory(own) for own in packed.storage])
        else:
            gather(packed, self._options.engine)

    def _restore(self, _layer: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
        """vLLM loads a sharded state into the parameters, before anything is packed."""
        ours = {key: state.pop(key) for key in list(state) if key.startswith(f"{prefix}anyfp4.")}
        codes = (own for key, own in ours.items() if key.endswith(".codes"))
        scales = (own for key, own in ours.items() if key.endswith("fp4_scales"))
        unpacked = zip(codes, scales, strict=True)
        text = json.dumps(self._settings).encode().ljust(SETTINGS_BYTES)
        tensors = {SETTINGS: torch.tensor(list(text), dtype=torch.uint8, device="cpu")}
        for stored in self._matrices:
            tensors |= stored.restored(unpacked)
        # A layer may have two names, and vLLM saves it once only if both give the same tensors.
        for name, values in tensors.items():
            state[prefix + name] = self._restored.setdefault(name, values)
