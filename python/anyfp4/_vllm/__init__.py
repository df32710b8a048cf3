"""`vllm serve MODEL --quantization anyfp4`.

vLLM calls `register` in every process of everyone who has this package. So that changes nothing
until our name is asked for, and only then is all that depends on vLLM's internals imported.
"""

import sys


def register() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from . import boms
    from .entry import AnyFp4Config

    register_quantization_config("anyfp4")(AnyFp4Config)
    # A process that hasn't imported it has no arguments to read.
    if arguments := getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None):
        boms.forgive_in(arguments)
