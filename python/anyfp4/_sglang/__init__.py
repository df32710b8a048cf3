"""`sglang serve --model-path MODEL --quantization anyfp4`.

SGLang calls `register` in every process of everyone who has this package. So that changes nothing
until our name is asked for, and only then is all that depends on SGLang's internals imported.
"""

from typing import Any


def _before_arguments_resolve(arguments: Any) -> None:
    if arguments.quantization == "anyfp4" and not getattr(arguments, "_resolution_finished", False):
        from .arguments import settle

        settle(arguments)


def _before_config_is_used(model_config: Any) -> None:
    if model_config.quantization == "anyfp4":
        from .loader import take_over

        take_over(model_config)


def register() -> None:
    """SGLang only logs a failure here. It then doesn't know our name, and refuses it."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_quantization_method_choices

    for target, hook in (
        ("server_args.ServerArgs.resolve_once", _before_arguments_resolve),
        ("configs.model_config.ModelConfig._config_draft_model", _before_config_is_used),
    ):
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.BEFORE)
    add_quantization_method_choices(["anyfp4"])
