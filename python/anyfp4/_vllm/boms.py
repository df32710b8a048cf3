"""vLLM reads a folder's JSON before it asks any plugin, and rejects a byte order mark."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._boms import has_boms, lasting_stand_in


def _use_stand_in(arguments: Any) -> None:
    folder = Path(arguments.model)
    if arguments.quantization != "anyfp4" or not has_boms(folder):
        return
    stand_in = lasting_stand_in(folder)
    arguments.served_model_name = arguments.served_model_name or arguments.model
    if arguments.tokenizer == arguments.model:
        arguments.tokenizer = stand_in
    arguments.model = stand_in


def _with_stand_in(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def wrapper(arguments: Any, *rest: Any, **options: Any) -> Any:
        _use_stand_in(arguments)
        return create(arguments, *rest, **options)

    return wrapper


def forgive_in(engine_arguments: Any) -> None:
    for name in ("create_engine_config", "create_model_config"):
        setattr(engine_arguments, name, _with_stand_in(getattr(engine_arguments, name)))
