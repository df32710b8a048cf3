"""vLLM shows a method only its own layer, whichever loader is in use. This finds its parent."""

import weakref
from typing import Any

import torch

CHILDREN = ("gate_up_proj", "experts")

_parents: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def watch() -> None:
    def note(parent: Any, name: str, child: Any) -> None:
        if name in CHILDREN and child is not None:
            _parents[child] = weakref.ref(parent)

    torch.nn.modules.module.register_module_module_registration_hook(note)


def parent_of(child: Any) -> Any:
    """None if its name isn't one of `CHILDREN`."""
    return _parents[child]() if child in _parents else None
