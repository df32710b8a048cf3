"""The command line. Whole models run here, and every other command is the C++ program's."""

import argparse
import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

from ._hub import is_hub_id, outline_of
from ._native import CheckpointError
from ._program import PROGRAM, printable

PRECISIONS = ("a16", "a8", "a4")
MORE_HELP = """
With the Python package, there are also:
  generate                    Answer a prompt with a model
  perplexity                  Measure a model on a text file, at one precision or several"""


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def temperature(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise ValueError
    return float(text)


def precisions(text: str) -> list[str]:
    if not set(text.split(",")) <= set(PRECISIONS):
        raise ValueError
    return text.split(",")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("anyfp4")
    commands = parser.add_subparsers(dest="command")
    generate, perplexity = commands.add_parser("generate"), commands.add_parser("perplexity")
    for command in (generate, perplexity):
        command.add_argument("model", help="a folder or a hub id")
        command.add_argument(
            "--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)"
        )
    generate.add_argument("prompt")
    generate.add_argument("--precision", choices=PRECISIONS, help="default: the checkpoint's")
    generate.add_argument("--max-new-tokens", type=positive, default=256, help="default: 256")
    generate.add_argument(
        "--temperature", type=temperature, help="0 is greedy (default: the model's)"
    )
    generate.add_argument("--raw", action="store_true", help="leave out the chat template")
    perplexity.add_argument("text", type=Path, help="a UTF-8 file")
    perplexity.add_argument(
        "--precision",
        type=precisions,
        default=[None],
        help="such as a16,a8 (default: the checkpoint's)",
    )
    perplexity.add_argument(
        "--window", type=positive, default=1024, help="in tokens (default: 1024)"
    )
    return parser


def plan_from_hub(model: str) -> int:
    try:
        with outline_of(model) as folder:
            arguments = [folder if own == model else own for own in sys.argv[1:]]
            result = subprocess.run([PROGRAM, *arguments], stderr=subprocess.PIPE, text=True)
    except CheckpointError as error:
        print(f"anyfp4: {printable(str(error))}", file=sys.stderr)
        return 2
    print(result.stderr.replace(str(folder), printable(model)), end="", file=sys.stderr)
    return result.returncode


def run() -> int:
    if sys.argv[1:] in (["-h"], ["--help"]):
        status = os.spawnv(os.P_WAIT, PROGRAM, ["anyfp4", "--help"])
        print(MORE_HELP.lstrip())
        return status
    if sys.argv[1:2] == ["plan"] and (model := next(filter(is_hub_id, sys.argv[2:]), None)):
        return plan_from_hub(model)
    if sys.argv[1:2] not in (["generate"], ["perplexity"]):
        os.execv(PROGRAM, ["anyfp4", *sys.argv[1:]])

    try:
        # argparse would hide a failure to write its help.
        with contextlib.redirect_stdout(io.StringIO()) as usage:
            arguments = make_parser().parse_args()
    except SystemExit as done:
        print(usage.getvalue(), end="")
        return 2 if done.code else 0
    try:
        from . import text
    except ImportError as error:
        print(f"anyfp4: {error}; install anyfp4[models]", file=sys.stderr)
        return 2
    try:
        getattr(text, arguments.command)(arguments)
    except (CheckpointError, MemoryError, OSError, ValueError) as error:
        print(f"anyfp4: {printable(str(error))}", file=sys.stderr)
        return 2
    except Exception as error:  # transformers meets a damaged file in many ways.
        cause = f"{arguments.model}: {type(error).__name__}: {error}"
        print(f"anyfp4: {printable(cause)}", file=sys.stderr)
        return 2
    return 0


def main() -> int:
    if sys.stdout is None:
        print("anyfp4: can't write the output: it is closed", file=sys.stderr)
        return 2
    try:
        status = run()
        sys.stdout.flush()
    except OSError as error:
        print(f"anyfp4: can't write the output: {error}", file=sys.stderr)
        with contextlib.suppress(OSError):  # Otherwise Python tries again as it exits.
            sys.stdout.close()
        return 2
    return status


if __name__ == "__main__":
    raise SystemExit(main())
