"""Our layers in TensorRT-LLM's PyTorch back end. It is experimental.

python -m anyfp4.trtllm serve MODEL [OPTIONS]
"""

import functools
from typing import Any

from ._engines import asked_precision
from ._launch import launch
from ._trtllm import require_known_release


@functools.cache
def install() -> None:
    """From now on each `tensorrt_llm.LLM` that this process makes runs its FP4 layers on ours."""
    require_known_release()
    from tensorrt_llm import LLM

    from ._trtllm.loader import Loader

    stock = LLM.__init__

    @functools.wraps(stock)
    def with_our_loader(self: Any, *arguments: Any, **options: Any) -> None:
        # Given a format, TensorRT-LLM would drop our loader and run its own kernels.
        for name in ("checkpoint_format", "checkpoint_loader"):
            if options.pop(name, None) is not None:
                raise ValueError(f"anyfp4 doesn't support {name}")
        stock(self, *arguments, **options, checkpoint_loader=Loader(asked_precision()))

    LLM.__init__ = with_our_loader


def _server() -> Any:
    install()
    from tensorrt_llm.commands.serve import main as serve

    return serve


def main() -> int:
    return launch(__doc__, ["serve"], _server)


if __name__ == "__main__":
    raise SystemExit(main())
