"""TensorRT-LLM has no hook for plugins, so all in here rests on its internals."""

RELEASE = "1.4."


def require_known_release() -> None:
    from tensorrt_llm import __version__ as found

    if not found.startswith(RELEASE):
        raise RuntimeError(f"anyfp4 needs TensorRT-LLM {RELEASE}x, not {found}")
