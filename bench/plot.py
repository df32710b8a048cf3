"""Plots the CSV of peers.py: each library's speed as a share of anyfp4's."""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

LINES = {
    "anyfp4": ("anyfp4", "#00796b", "-"),
    "humming": ("Humming", "#d84315", "-"),
    "cublas": ("cuBLAS, unquantized", "#616161", "--"),
}
TITLES = {"a16": "BF16 activations", "a8": "FP8 activations"}

# By precision, case and library, and then by tokens.
Times = dict[tuple[str, str, str], dict[int, float]]


def read_times(path: Path, format: str) -> Times:
    """Humming gets the better of its times with and without dependent launch."""
    times: Times = defaultdict(dict)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            if row["format"] == format and row["passed"] == "True":
                line = times[row["precision"], row["case"], row["library"].removesuffix("-pdl")]
                tokens, us = int(row["tokens"]), float(row["us"])
                line[tokens] = min(us, line.get(tokens, us))
    return times


def plot(times: Times, format: str, out: Path) -> None:
    cases = list(dict.fromkeys(case for _, case, _ in times))
    figure, grid = plt.subplots(
        len(TITLES),
        len(cases),
        figsize=(2.4 * len(cases), 4.8),
        sharex=True,
        sharey="row",
        squeeze=False,
        layout="constrained",
    )
    for row, (precision, title) in zip(grid, TITLES.items(), strict=True):
        row[0].set_ylabel(f"{title}\nspeed over anyfp4's")
        for axes, case in zip(row, cases, strict=True):
            ours = times[precision, case, "anyfp4"]
            for library, (label, color, style) in LINES.items():
                line = times[precision, case, library]
                speeds = [ours[tokens] / us for tokens, us in line.items()]
                axes.plot(list(line), speeds, style, color=color, marker=".", label=label)
            axes.set_xscale("log")
            axes.set_xticks(list(ours), list(map(str, ours)), fontsize=7)
            axes.minorticks_off()
            axes.grid(alpha=0.25)
        row[0].set_ylim(bottom=0)
    for top, bottom, case in zip(grid[0], grid[-1], cases, strict=True):
        top.set_title(f"{format.upper()} {case}", fontsize=10)
        bottom.set_xlabel("tokens")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path, help="the image to write")
    parser.add_argument("--format", choices=("nvfp4", "mxfp4"), default="mxfp4")
    arguments = parser.parse_args()
    plot(read_times(arguments.results, arguments.format), arguments.format, arguments.out)
