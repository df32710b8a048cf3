"""Plots the CSV of peers.py, against anyfp4, or of moe_peers.py, against h100.csv's floor."""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

LINES = {
    "anyfp4": ("anyfp4", "#00796b", "-"),
    "humming": ("Humming", "#d84315", "-"),
    "cublas": ("cuBLAS, unquantized", "#616161", "--"),
    "grouped_mm": ("torch._grouped_mm, BF16 weights", "#616161", "--"),
}
TITLES = {"a16": "BF16 activations", "a8": "FP8 activations"}

# By precision, case and library, and then by tokens.
Times = dict[tuple[str, str, str], dict[int, float]]


def read_times(path: Path, format: str) -> Times:
    """Humming gets its best time over the ways in which it was run, at any allowed precision."""
    times: Times = defaultdict(dict)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            if row["format"] != format or row["passed"] != "True":
                continue
            library, tokens, us = row["library"].split("-")[0], int(row["tokens"]), float(row["us"])
            for allowed in {row["precision"], "a8" if library == "humming" else row["precision"]}:
                line = times[allowed, row["case"], library]
                line[tokens] = min(us, line.get(tokens, us))
    return times


def read_floors(format: str) -> Times:
    floors: Times = {}
    with (Path(__file__).parent / "h100.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            if (row["op"], row["format"]) == ("moe", format):
                line = floors.setdefault((row["precision"], row["case"], "floor"), {})
                line[int(row["tokens"])] = float(row["floor_us"])
    return floors


def plot(times: Times, format: str, out: Path) -> None:
    cases = list(dict.fromkeys(case for _, case, _ in times))
    floors = read_floors(format)
    moe = ("a16", cases[0], "floor") in floors
    figure, grid = plt.subplots(
        len(TITLES),
        len(cases),
        figsize=(12, 4.8),
        sharex="row",
        sharey="row",
        squeeze=False,
        layout="constrained",
    )
    for row, (precision, title) in zip(grid, TITLES.items(), strict=True):
        row[0].set_ylabel(title + ("\ntime over the floor" if moe else "\nspeed over anyfp4's"))
        for axes, case in zip(row, cases, strict=True):
            base = floors[precision, case, "floor"] if moe else times[precision, case, "anyfp4"]
            for library, (label, color, style) in LINES.items():
                line = {m: us for m, us in times[precision, case, library].items() if m in base}
                if line:
                    ratios = [us / base[m] if moe else base[m] / us for m, us in line.items()]
                    axes.plot(list(line), ratios, style, color=color, marker=".", label=label)
            if moe:
                axes.axhline(1, color="black", linewidth=1, label="floor")
                axes.set_yscale("log", base=2)
                axes.yaxis.set_major_formatter("{x:g}x")
            axes.set_xscale("log")
            axes.set_xticks(list(base), list(map(str, base)), fontsize=7)
            axes.minorticks_off()
            axes.grid(alpha=0.25)
        row[0].set_ylim(bottom=0.9 if moe else 0)
    for top, bottom, case in zip(grid[0], grid[-1], cases, strict=True):
        top.set_title(f"{format.upper()} {case}", fontsize=10)
        bottom.set_xlabel("tokens")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path, help="the image to write")
    parser.add_argument("--format", choices=("nvfp4", "mxfp4"), default="mxfp4")
    arguments = parser.parse_args()
    plot(read_times(arguments.results, arguments.format), arguments.format, arguments.out)
