"""Finds the folder of a model, which may be on the hub."""

import json
import shutil
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from ._native import CheckpointError

HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
CONFIGS = ("config.json", "hf_quant_config.json")
WHOLE_MODEL = ("*.json", "*.safetensors", "*.jinja", "*.model", "*.txt", "*.tiktoken")


def find_folder(
    model: str | PathLike[str],
    files: Sequence[str] = WHOLE_MODEL,
    subfolder: str | None = None,
    **hub_options: Any,
) -> Path:
    """A folder stays as it is, and of a hub id those `files` are downloaded."""
    if Path(model).exists():
        return Path(model, subfolder or "")
    prefix = f"{subfolder}/" if subfolder else ""
    try:
        from huggingface_hub import snapshot_download

        snapshot = snapshot_download(
            str(model),
            allow_patterns=[prefix + own for own in files],
            ignore_patterns=prefix + "*/*",  # They hold the same weights in other formats.
            **hub_options,
        )
    except (ImportError, OSError, ValueError) as error:
        raise CheckpointError(
            f"{model} is no folder, and not a hub id that loads: {error}"
        ) from error
    return Path(snapshot, prefix)


def is_hub_id(model: str | PathLike[str]) -> bool:
    owner, _, name = str(model).partition("/")
    plausible = owner[:1].isalnum() and name[:1].isalnum() and "/" not in name
    return isinstance(model, str) and plausible and not Path(owner).exists()


@contextmanager
def outline_of(model: str) -> Iterator[Path]:
    """A folder with a hub model's configs, and shards that have their headers and no data."""
    configs = find_folder(model, CONFIGS)
    with tempfile.TemporaryDirectory() as place:
        for name in CONFIGS:
            with suppress(FileNotFoundError):
                shutil.copyfile(configs / name, Path(place, name))
        _write_hollow_shards(Path(place), _headers_of(model))
        try:
            yield Path(place)
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(place, model)) from None


def _headers_of(model: str) -> Any:
    """None if the hub won't give them, and the plan then says that it comes from the config."""
    from huggingface_hub import get_safetensors_metadata

    try:
        return get_safetensors_metadata(model)
    except Exception:  # Its HTTP library's errors have no base in common with its own.
        return None


def _write_hollow_shards(folder: Path, headers: Any) -> None:
    if headers is None:
        return
    # Names from the hub don't become paths.
    files = {name: f"{index}.safetensors" for index, name in enumerate(headers.files_metadata)}
    for name, shard in headers.files_metadata.items():
        header = {
            key: {"dtype": own.dtype, "shape": own.shape, "data_offsets": own.data_offsets}
            for key, own in shard.tensors.items()
        }
        text = json.dumps(header).encode()
        with (folder / files[name]).open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            ends = (own.data_offsets[1] for own in shard.tensors.values())
            file.truncate(file.tell() + max(ends, default=0))
    index = {"weight_map": {key: files[name] for key, name in headers.weight_map.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
