"""The package comes from a build tree, so an engine needs what installing it would declare."""

import tempfile
from pathlib import Path

import tomllib

METADATA = tempfile.TemporaryDirectory()


def declare(name, version, entry_points):
    info = Path(METADATA.name, f"{name}-{version}.dist-info")
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, entries in entry_points.items():
            print(f"[{group}]", *map(" = ".join, entries.items()), sep="\n", file=file)


project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
declare("anyfp4", project["version"], project["entry-points"])
