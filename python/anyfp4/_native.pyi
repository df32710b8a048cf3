from os import PathLike

from ._arguments import LayerOptions, MoeOptions, RouteCall, Routing, WeightView

version: str

class CheckpointError(Exception): ...

class Layer:
    def info(self) -> tuple[str, str, int, int, int, int]: ...
    def workspace_bytes(self, tokens: int, top_k: int, /) -> int: ...
    def plan(
        self, tokens: int, top_k: int, dtype: int, kernel: str | None, map: int, map_size: int, /
    ) -> str: ...
    def run(
        self,
        tokens: int,
        dtype: int,
        x: tuple[int, int],
        out: tuple[int, int],
        workspace: tuple[int, int],
        routing: Routing,
        stream: int,
        kernel: str | None,
        /,
    ) -> None: ...

class Checkpoint:
    def describe(self) -> str: ...
    def linear(self, names: list[str], options: LayerOptions, /) -> Layer: ...
    def moe(self, name: str, options: LayerOptions, /) -> Layer: ...

def linear(parts: list[WeightView], options: LayerOptions, /) -> Layer: ...
def moe(
    gate: WeightView | None,
    up: WeightView,
    down: WeightView,
    moe_options: MoeOptions,
    options: LayerOptions,
    /,
) -> Layer: ...
def route(call: RouteCall, /) -> None: ...
def open_checkpoint(folder: str | PathLike[str], /) -> Checkpoint: ...
def plan_model(
    folder: str | PathLike[str], gpu: str | None, precision: str | None, tokens: int, tp: int, /
) -> str: ...
