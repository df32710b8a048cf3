"""vLLM's entry point. It stands outside the package so that it loads even where that doesn't.

vLLM would only log such a failure, and then serve `--quantization anyfp4` with its own kernels.
"""

from typing import Any


def register() -> None:
    try:
        from anyfp4 import _vllm
    except ImportError as error:
        _register_failure(error)
    else:
        _vllm.register()


def _register_failure(error: ImportError) -> None:
    """Only those who ask for us get the error."""
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

    def fail(*_: object) -> None:
        raise ImportError(f"--quantization anyfp4 can't load the library: {error}") from error

    class Unavailable(QuantizationConfig):  # type: ignore[misc]
        get_config_filenames = from_config = staticmethod(fail)

        @staticmethod
        def override_quantization_method(_: Any, user_quant: str | None, **__: Any) -> None:
            if user_quant == "anyfp4":
                fail()

    register_quantization_config("anyfp4")(Unavailable)
