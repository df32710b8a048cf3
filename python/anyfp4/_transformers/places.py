"""Where in a model each of a checkpoint's tensors goes. transformers renames and joins some."""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)


class Places:
    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        conversions = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [own for own in conversions if isinstance(own, WeightRenaming)]
        self._converters = [own for own in conversions if isinstance(own, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._tensors = model.state_dict()

    def of_tensor(self, name: str) -> tuple[str | None, str | None]:
        """Its name in the model, which is None for a part that the model leaves out. If it isn't
        only renamed, also the pattern by which it is converted."""
        key, pattern = rename_source_key(
            name, self._renamings, self._converters, self._prefix, self._tensors
        )
        if key in self._tensors:
            return key, pattern
        return name if name in self._tensors else None, None

    def has_layer(self, layer: str) -> bool:
        if not layer.endswith(".experts"):
            return self.of_tensor(f"{layer}.weight")[0] is not None
        return bool(self.of_experts(layer) or self.of_tensor(f"{layer}.0.down_proj.weight")[0])

    def part_of_join(self, pattern: str) -> tuple[int, int] | None:
        """Which of how many matrices it is, if the conversion only joins their rows."""
        converter = next(own for own in self._converters if pattern in own.source_patterns)
        (operation, *others), patterns = converter.operations, converter.source_patterns
        if others or type(operation) is not Concatenate or operation.dim != 0:
            return None
        return patterns.index(pattern), len(patterns)

    def of_experts(self, layer: str) -> str | None:
        """The module that has them all in stacks."""
        block = layer.rpartition(".")[0]
        for name in (
            f"{layer}.down_proj",
            f"{layer}.0.down_proj.weight",
            f"{layer}.0.w2.weight",
            f"{block}.down_proj.weight",
        ):
            key, _ = self.of_tensor(name)
            if key is not None and key.endswith(".down_proj") and self._tensors[key].ndim == 3:
                return key.rpartition(".")[0]
        return None
