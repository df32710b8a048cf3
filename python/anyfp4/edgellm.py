"""Our MoE plugins in TensorRT-Edge-LLM's Python builder, runtime and server.

python -m anyfp4.edgellm build|serve ARGUMENTS
"""

import ctypes
import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from ._launch import launch

RELEASE = "0.11."
LIBRARY = Path(__file__).with_name("libanyfp4_tensorrt.so")
COMMANDS = {"build": "experimental.builder.cli", "serve": "experimental.server.cli"}


def _stock_library() -> str:
    from tensorrt_edgellm._native import NativeManifestNotFoundError
    from tensorrt_edgellm._native.load import resolve_payload

    for variable in ("ANYFP4_EDGELLM_PLUGIN", "EDGELLM_PLUGIN_PATH"):
        # The second names our library where it is set for Edge-LLM's C++ programs.
        if (path := os.environ.get(variable)) and Path(path).name != LIBRARY.name:
            return path
    try:
        return str(resolve_payload().plugin)
    except NativeManifestNotFoundError:
        raise RuntimeError(
            "with Edge-LLM built from source, set ANYFP4_EDGELLM_PLUGIN to the path of its "
            "libNvInfer_edgellm_plugin.so"
        ) from None


@functools.cache
def install() -> None:
    """From now on this process builds and runs Edge-LLM's engines with our MoE plugins."""
    from tensorrt_edgellm import __version__ as found

    if not found.startswith(RELEASE):
        raise RuntimeError(f"anyfp4 needs TensorRT-Edge-LLM {RELEASE}x, not {found}")
    if not LIBRARY.exists():
        raise RuntimeError(
            "anyfp4 was built without TensorRT's headers: install it again, with "
            "`-C cmake.define.TENSORRT_INCLUDE_DIR=FOLDER`"
        )
    from experimental.server.runtime import engine_build
    from tensorrt_edgellm._native.dependencies import require_tensorrt

    require_tensorrt()
    # Edge-LLM then opens the library that ours has opened, which registers nothing a second time.
    os.environ["ANYFP4_EDGELLM_PLUGIN"] = os.environ["EDGELLM_PLUGIN_PATH"] = _stock_library()
    start = ctypes.CDLL(str(LIBRARY)).initEdgellmPlugins
    start.restype = ctypes.c_bool
    if not start(None, b""):
        raise RuntimeError("Edge-LLM's plugins weren't replaced, for the reason printed above")
    # The server's cache of engines doesn't know which plugins built them.
    engine_build._CACHE_LAYOUT_VERSION = f"{engine_build._CACHE_LAYOUT_VERSION} anyfp4"


def _program() -> Any:
    install()
    return importlib.import_module(COMMANDS[sys.argv.pop(1)]).main


def main() -> int:
    return launch(__doc__, COMMANDS, _program)


if __name__ == "__main__":
    raise SystemExit(main())
