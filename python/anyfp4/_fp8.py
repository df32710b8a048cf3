"""The FP8 layers of a mixed checkpoint. They become torch's own layers, in the model's dtype."""

import json
from pathlib import Path

import torch
from safetensors import safe_open

from ._native import CheckpointError

# Whatever its name says, each multiplies.
SCALES = ("weight_scale", "weight_scale_inv", "scale")
BLOCK = 128


def apply_scales(folder: Path, weights: dict[str, torch.Tensor]) -> None:
    """`weights` hold FP8 values, by their layers' names in the checkpoint."""
    if not weights:
        return
    index = folder / "model.safetensors.index.json"
    if index.exists():
        files = {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}
    else:
        files = set(folder.glob("[!.]*.safetensors"))
    waiting = dict(weights)
    for path in files:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                layer, _, suffix = key.rpartition(".")
                if layer in waiting and suffix in SCALES:
                    weight = waiting.pop(layer)
                    scale = _spread(f"{path}: {key}", file.get_tensor(key), weight.shape)
                    weight.data = (weight.float() * scale).to(weight.dtype)
    if waiting:
        raise CheckpointError(f"{folder}: {min(waiting)}: it is FP8, but has no weight_scale")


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
