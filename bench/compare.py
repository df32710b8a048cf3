"""Sets the output of `anyfp4 bench --preset h100 --json` beside h100.csv, as Markdown tables."""

import argparse
import csv
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

KEYS = ("op", "case", "format", "precision", "tokens")
Cell = dict[str, Any]


def joined(results: Path) -> list[Cell]:
    with (Path(__file__).parent / "h100.csv").open(newline="") as file:
        recorded = {tuple(row[key] for key in KEYS): row for row in csv.DictReader(file)}
    cells = []
    for cell in json.loads(results.read_text())["cells"]:
        row = recorded[tuple(str(cell[key]) for key in KEYS)]
        if not cell["passed"]:
            raise SystemExit(f"a cell gave a wrong result: {cell}")
        cells.append(cell | {key: float(row[key]) for key in ("peer_us", "target_us")})
    return cells


def print_table(heading: list[str], rows: list[list[str]]) -> None:
    for row in (heading, ["--:"] * len(heading), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def print_summary(cells: list[Cell]) -> None:
    groups = defaultdict(list)
    for cell in cells:
        groups[cell["op"], cell["precision"], cell["tokens"]].append(cell)
    rows = []
    for key, group in groups.items():
        speedups = [cell["peer_us"] / cell["us"] for cell in group]
        ratios = (
            geometric_mean(speedups),
            min(speedups),
            geometric_mean(cell["peer_us"] / cell["us_without_dependent_launch"] for cell in group),
            geometric_mean(cell["us"] / cell["target_us"] for cell in group),
        )
        rows.append([*map(str, key), *(f"{ratio:.2f}" for ratio in ratios)])
    heading = ["Layer", "Allows", "Tokens", "Speed over best peer", "Worst cell"]
    print_table([*heading, "Without dependent launch", "Time over target"], rows)


def print_times(cells: list[Cell]) -> None:
    """Each entry is our time and, in brackets, the best peer's."""
    for kind in dict.fromkeys((cell["op"], cell["precision"]) for cell in cells):
        own = [cell for cell in cells if (cell["op"], cell["precision"]) == kind]
        rows = defaultdict(list)
        for cell in own:
            entry = f"{cell['us']:.1f} ({cell['peer_us']:.1f})"
            rows[cell["case"], cell["format"]].append(entry)
        tokens = dict.fromkeys(str(cell["tokens"]) for cell in own)
        print_table(
            [" ".join(kind), "Format", *tokens], [[*key, *row] for key, row in rows.items()]
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    all_cells = joined(parser.parse_args().results)
    print_summary(all_cells)
    print_times(all_cells)
