"""A layer's weights in a state dict: unpacked, low nibble first, and in host memory."""

from typing import Any

import torch

from .weight import FLOATS, Weight


def _names(layer: Any, count: int) -> list[str]:
    if layer._storage.info.shared_rows:
        names = ["gate", "up", "down"][-count // 2 :]
        return names + [f"shared.{name}" for name in names]
    if layer.experts:
        return ["gate", "up", "down"][-count:]
    return [f"parts.{index}" for index in range(count)]


def keys_of(layer: Any) -> list[str]:
    infos = layer._storage.weight_infos()
    return [
        f"{name}.{field}"
        for name, info in zip(_names(layer, len(infos)), infos, strict=True)
        for field in ("codes", f"{info.format}_scales", *FLOATS)
        if getattr(info, f"has_{field}", True)
    ]


def tensors_of(layer: Any) -> dict[str, torch.Tensor]:
    weights, tensors = layer._storage.unpack("cpu"), {}
    for name, weight in zip(_names(layer, len(weights)), weights, strict=True):
        tensors[f"{name}.codes"] = _in_order(weight.codes, weight.high_nibble_first)
        tensors[f"{name}.{weight.format}_scales"] = weight.scales
        for field in FLOATS:
            if (values := getattr(weight, field)) is not None:
                own = torch.tensor(values)
                tensors[f"{name}.{field}"] = own if len(weight.shape) == 3 else own[0]
    return tensors


def weights_of(layer: Any, tensors: dict[str, torch.Tensor]) -> list[Weight]:
    """Like those of `layer`, but for their values."""
    infos, weights = layer._storage.weight_infos(), []
    for index, (name, info) in enumerate(zip(_names(layer, len(infos)), infos, strict=True)):
        rows = (*layer._storage.experts_of(index), info.rows)
        codes, scales = f"{name}.codes", f"{name}.{info.format}_scales"
        for key, columns in ((codes, info.columns // 2), (scales, info.columns // info.block)):
            if (found := tensors[key].shape) != (*rows, columns):
                raise ValueError(f"{key} is {list(found)}, but the layer's is {[*rows, columns]}")
        floats = {field: tensors.get(f"{name}.{field}") for field in FLOATS}
        weights.append(
            Weight(
                info.format,
                _in_order(tensors[codes], info.high_nibble_first),
                tensors[scales],
                high_nibble_first=info.high_nibble_first,
                **floats,
            )
        )
    return weights


def _in_order(codes: torch.Tensor, exchange_nibbles: bool) -> torch.Tensor:
    if not exchange_nibbles or codes.itemsize != 1:
        return codes
    return codes.view(torch.uint8) << 4 | codes.view(torch.uint8) >> 4
