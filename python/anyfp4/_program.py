"""The C++ program, which the package carries."""

import re
from pathlib import Path

PROGRAM = Path(__file__).parent / "anyfp4"


def printable(text: str) -> str:
    """What a model or a file says must not drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)
