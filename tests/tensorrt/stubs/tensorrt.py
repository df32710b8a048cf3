"""PyPI has TensorRT's runtime and its registry, but not its builder."""

from unittest.mock import Mock

from tensorrt_lean_bindings import *  # noqa: F403
from tensorrt_lean_bindings import __version__  # noqa: F401


def __getattr__(name):
    """Edge-LLM names some of the builder's types as it is imported."""
    if name.startswith("_"):
        raise AttributeError(name)
    return Mock()
