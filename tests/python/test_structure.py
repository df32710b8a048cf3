"""The rules of the source tree."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src"
FAMILIES = [folder.name for folder in (SOURCE / "families").iterdir() if folder.is_dir()]


def folder_of(path):
    return "/".join(path.parts[: 2 if path.parts[0] == "families" else 1])


def includes(path):
    named = map(Path, re.findall(r'#include "(.*)"', (SOURCE / path).read_text()))
    return [own for own in named if (SOURCE / own).exists()]


def sources(*suffixes):
    return [path.relative_to(SOURCE) for path in SOURCE.rglob("*") if path.suffix in suffixes]


def test_no_folders_include_each_other():
    graph = defaultdict(set)
    for path in sources(".cpp", ".cu", ".cuh", ".h"):
        graph[folder_of(path)] |= {folder_of(own) for own in includes(path)} - {folder_of(path)}
    assert "plan" in graph["layer"]
    graphlib.TopologicalSorter(graph).prepare()
    for folder, used in graph.items():
        assert folder.startswith("families") or not any("families" in own for own in used), folder


def test_no_kernel_is_compiled_from_another_familys_files():
    def reached(path):
        return {folder_of(path)}.union(*map(reached, includes(path)))

    kernels = sources(".cu")
    assert len(kernels) > len(FAMILIES)
    for path in kernels:
        assert {own for own in reached(path) if "families" in own} <= {folder_of(path)}, path
