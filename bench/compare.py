"""Sets our times beside those of h100.csv, as Markdown tables."""

import argparse
import csv
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

KEYS = ("op", "case", "format", "precision", "tokens")
UNCHAINED = "us_without_dependent_launch"
Cell = dict[str, Any]


def read_csv(path: Path) -> list[Cell]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def measured(results: Path) -> list[Cell]:
    if results.suffix != ".csv":
        return list(json.loads(results.read_text())["cells"])
    return [
        row | {"op": "moe", "us": float(row["us"]), "passed": row["passed"] == "True"}
        for row in read_csv(results)
        if row["library"] == "anyfp4"
    ]


def joined(results: Path) -> list[Cell]:
    ours = {tuple(str(cell[key]) for key in KEYS): cell for cell in measured(results)}
    cells = []
    for row in read_csv(Path(__file__).parent / "h100.csv"):
        if cell := ours.get(tuple(row[key] for key in KEYS)):
            if not cell["passed"]:
                raise SystemExit(f"a cell gave a wrong result: {cell}")
            cells.append(cell | {key: float(row[key]) for key in ("peer_us", "target_us")})
    if not cells:
        raise SystemExit(f"{results} has no cell of h100.csv")
    return cells


def print_table(heading: list[str], rows: list[list[str]]) -> None:
    for row in (heading, ["--:"] * len(heading), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def print_summary(cells: list[Cell]) -> None:
    def speeds(group: list[Cell], time: str = "us") -> list[float]:
        return [cell["peer_us"] / cell[time] for cell in group]

    groups = defaultdict(list)
    for cell in cells:
        groups[cell["op"], cell["precision"], cell["tokens"]].append(cell)
    rows = []
    for key, group in groups.items():
        ratios = {
            "Speed over best peer": geometric_mean(speeds(group)),
            "Worst cell": min(speeds(group)),
        }
        if UNCHAINED in group[0]:
            ratios["Without dependent launch"] = geometric_mean(speeds(group, UNCHAINED))
        ratios["Time over target"] = geometric_mean(own["us"] / own["target_us"] for own in group)
        rows.append([*map(str, key), *(f"{ratio:.2f}" for ratio in ratios.values())])
    print_table(["Layer", "Allows", "Tokens", *ratios], rows)
    for op in dict.fromkeys(cell["op"] for cell in cells):
        overall = geometric_mean(speeds([cell for cell in cells if cell["op"] == op]))
        print(f"Over all {op} cells: {overall:.2f} times the best peer's speed.\n")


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
    parser.add_argument(
        "results", type=Path, help="from `anyfp4 bench --preset h100 --json`, or moe_peers.py's CSV"
    )
    all_cells = joined(parser.parse_args().results)
    print_summary(all_cells)
    print_times(all_cells)
