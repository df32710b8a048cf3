"""The FP8 layers of a mixed checkpoint. They become torch's own layers, in the model's dtype."""

from pathlib import Path

import torch

from ._native import CheckpointError

# Whatever its name says, each multiplies.
SCALES = ("weight_scale", "weight_scale_inv", "scale")
BLOCK = 128


def dequantize(folder: Path, layer: str, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    """Takes the layer's scale out of `tensors`, and returns its weight as FP32."""
    keys = [key for suffix in SCALES if (key := f"{layer}.{suffix}") in tensors]
    if len(keys) != 1:
        cause = f"both {keys[0]} and {keys[1]}" if keys else "no weight_scale"
        raise CheckpointError(f"{folder}: {layer}: it is FP8, but has {cause}")
    weight = tensors[f"{layer}.weight"]
    return weight.float() * _spread(f"{folder}: {keys[0]}", tensors.pop(keys[0]), weight.shape)


def _spread(name: str, stored: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Gives each weight the scale of its matrix, row, block or tile."""
    scale = (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()
    if not scale.isfinite().all():
        raise CheckpointError(f"{name}: it holds a NaN or an infinity")
    if scale.ndim < 2:
        scale = scale.reshape(-1, 1)
    for axis, size in enumerate(shape):
        count = scale.shape[axis]
        if scale.ndim != 2 or count == 0 or (count != -(-size // BLOCK) and size % count != 0):
            raise CheckpointError(
                f"{name}: {list(stored.shape)} doesn't suit a weight of {list(shape)}"
            )
        if count > 1:
            block = BLOCK if count == -(-size // BLOCK) else size // count
            scale = scale.repeat_interleave(block, axis).narrow(axis, 0, size)
    return scale
