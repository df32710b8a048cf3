"""Some editors put a byte order mark in front of JSON, and engines can't read that."""

import atexit
import codecs
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _has_bom(file: Path) -> bool:
    if file.suffix != ".json" or not file.is_file():
        return False
    with file.open("rb") as opened:
        return opened.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


def has_boms(folder: Path) -> bool:
    return folder.is_dir() and any(map(_has_bom, folder.iterdir()))


def _link_without_boms(folder: Path, stand_in: Path) -> None:
    for file in folder.absolute().iterdir():
        if _has_bom(file):
            (stand_in / file.name).write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
        else:
            (stand_in / file.name).symlink_to(file)


@contextmanager
def without_boms(folder: Path) -> Iterator[Path]:
    """The folder, or a stand-in for it if it needs one."""
    if not has_boms(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as place:
        _link_without_boms(folder, Path(place))
        yield Path(place)


def lasting_stand_in(folder: Path) -> str:
    """For as long as this process runs."""
    place = tempfile.mkdtemp(prefix=f"{folder.name[:100]}-")
    atexit.register(shutil.rmtree, place, ignore_errors=True)
    _link_without_boms(folder, Path(place))
    return place
