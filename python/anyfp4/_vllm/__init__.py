"""`vllm serve MODEL --quantization anyfp4`.

vLLM calls `register` in every process of everyone who has this package. So that only adds a name,
and all that depends on vLLM's internals is imported once the name has been asked for.
"""


def register() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from .entry import AnyFp4Config

    register_quantization_config("anyfp4")(AnyFp4Config)
