"""`python -m anyfp4.ENGINE COMMAND`: an engine's own program, with our adapter installed."""

import sys
from collections.abc import Callable, Collection

from ._program import printable


def launch(doc: str, commands: Collection[str], prepare: Callable[[], Callable[[], object]]) -> int:
    """The last line of `doc` is the usage. `prepare` gives the engine's program."""
    if sys.argv[1:2] not in ([name] for name in commands):
        print(f"usage: {doc.splitlines()[-1]}", file=sys.stderr)
        return 0 if sys.argv[1:] in (["-h"], ["--help"]) else 2
    try:
        program = prepare()
    except (ImportError, OSError, RuntimeError) as error:
        print(f"anyfp4: {printable(str(error))}", file=sys.stderr)
        return 2
    program()
    return 0
