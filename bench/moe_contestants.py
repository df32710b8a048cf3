"""anyfp4 and its peers as whole MoE layers, all made from the same FP4 weights.

The peers have no sort, so they are handed sorted routing before the clock starts. Their activation
and quantizing are Humming's fused pass, and their weighted sum is one Triton kernel.
"""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import anyfp4
import torch
import triton
import triton.language as tl
from contestants import humming_layer
from humming.forward import may_process_input
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.ops import process_input
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config
from measure import Call
from weights import Tensor, Weights

HUMMING_ACTIVATIONS: dict[str, dict[str, Any]] = {
    "swiglu": {
        "activation_type": "binary_split",
        "activation_impl": "__fdividef(a, 1.0f + __expf(-a)) * b",
    },
    "relu2": {"activation_type": "unary", "activation_impl": "fmaxf(a, 0.0f) * fmaxf(a, 0.0f)"},
}


class Experts:
    def __init__(self, format: str, hidden: int, width: int, count: int, activation: str) -> None:
        self.count, self.activation = count, activation
        self.up = Weights(format, width if activation == "relu2" else 2 * width, hidden, count)
        self.down = Weights(format, hidden, width, count)
        # Every FP4 weight is exact in BF16.
        self.dense = [
            torch.cat([weights.dequantize(slice(e, e + 8)).bfloat16() for e in range(0, count, 8)])
            for weights in (self.up, self.down)
        ]

    def reference(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        y = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            tokens, choices = torch.where(ids == expert)
            hidden = x[tokens].float() @ self.dense[0][expert].float().T
            if self.activation == "relu2":
                hidden = hidden.relu().square()
            else:
                gate, up = hidden.chunk(2, -1)
                hidden = gate * gate.sigmoid() * up
            y[tokens] += hidden @ self.dense[1][expert].float().T * weights[tokens, choices, None]
        return y


@dataclass
class MoeContestant:
    name: str
    precision: str
    # Takes x, expert ids, expert weights and out.
    bind: Callable[[Tensor, Tensor, Tensor, Tensor], Call]


def ours(experts: Experts, precision: str) -> MoeContestant:
    width = experts.down.columns
    layer = anyfp4.MoE(
        gate=None if experts.activation == "relu2" else experts.up.ours(slice(width)),
        up=experts.up.ours(slice(-width, None)),
        down=experts.down.ours(),
        activation=experts.activation,
        precision=precision,
    )

    def bind(x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> Call:
        return partial(layer, x, ids, weights, out=out)

    return MoeContestant("anyfp4", precision, bind)


@triton.jit  # type: ignore[untyped-decorator]
def sum_kernel(
    outputs: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    top_k: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros([block], tl.float32)
    for choice in tl.static_range(top_k):
        slot = token * top_k + choice
        values = tl.load(outputs + tl.load(rows + slot) * width + columns, columns < width)
        total += tl.load(weights + slot) * values.to(tl.float32)
    tl.store(out + token * width + columns, total, columns < width)


def weighted_sum(outputs: Tensor, rows: Tensor, weights: Tensor, out: Tensor) -> None:
    tokens, width = out.shape
    block = 1024
    grid = (tokens, triton.cdiv(width, block))
    sum_kernel[grid](outputs, rows, weights, out, width, weights.shape[1], block)


def sort(ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each slot's row, and where each expert's rows start and the last's end."""
    sorted_ids, slots = ids.flatten().sort()
    starts = torch.searchsorted(sorted_ids, torch.arange(count + 1, device="cuda"))
    return slots.argsort().view_as(ids), starts


def grouped_mm(experts: Experts) -> MoeContestant:
    up, down = (dense.mT for dense in experts.dense)

    def bind(x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> Call:
        rows, starts = sort(ids, experts.count)
        ends = starts[1:].int()

        def call() -> None:
            hidden = torch._grouped_mm(
                process_input(x, layout="scatter", scatter_idx=rows)[0], up, ends
            )
            hidden = process_input(hidden, **HUMMING_ACTIVATIONS[experts.activation])[0]
            weighted_sum(torch._grouped_mm(hidden, down, ends), rows, weights, out)

        return call

    return MoeContestant("grouped_mm", "a16", bind)


def humming_configs(layer: HummingLayer, slots: int, mode: str, overlap: bool) -> dict[str, str]:
    """Its own choice of kernel."""
    tuning = get_heuristics_config(layer.humming_config, slots, gemm_type=mode)
    return {
        "compute_config": json.dumps({"gemm_type": mode}),
        "tuning_config": json.dumps([[0, 1 << 30, tuning | {"use_pdl": overlap}]]),
    }


def humming(experts: Experts, precision: str, slot_counts: Sequence[int]) -> list[MoeContestant]:
    """Its GEMMs either gather their rows ("indexed") or are given them in order."""
    up, down = (humming_layer(weights, precision) for weights in (experts.up, experts.down))
    ways = list(product(("indexed", "grouped_contiguous"), (False, True)))

    def compile_for(layer: HummingLayer, slots: int, way: tuple[str, bool]) -> None:
        HummingKernel.prepare_kernels(
            layer.humming_config.to_str(), **humming_configs(layer, slots, *way)
        )

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_for, *zip(*product((up, down), slot_counts, ways), strict=True)))

    def bind(
        mode: str, overlap: bool, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor
    ) -> Call:
        rows, starts = sort(ids, experts.count)
        indexed = mode == "indexed"
        if indexed:
            rows = torch.arange(ids.numel(), device="cuda")

        def gemm(layer: HummingLayer, top_k: int, **steps: Any) -> Callable[[Tensor], Tensor]:
            options: dict[str, Any] = humming_configs(layer, ids.numel(), mode, overlap)
            if indexed:
                tile = json.loads(options["tuning_config"])[0][2]["block_shape"][0]
                blocks = generate_moe_tensors(ids, experts.count, mode, tile)[2:]
                options |= zip(
                    ("sorted_ids", "expert_ids", "num_tokens_padded"), blocks, strict=True
                )
                options["top_k"] = top_k
            else:
                options["expert_layout"] = starts

            def run(inputs: Tensor) -> Tensor:
                inputs, group_scales, token_scales = may_process_input(
                    layer.humming_config, inputs, use_pdl=overlap, **steps
                )
                scales = token_scales if group_scales is None else group_scales
                return layer(inputs, input_scale=scales, **options)

            return run

        first = gemm(
            up, ids.shape[1], **({} if indexed else {"layout": "scatter", "scatter_idx": rows})
        )
        second = gemm(down, 1, **HUMMING_ACTIVATIONS[experts.activation])
        return lambda: weighted_sum(second(first(x)), rows, weights, out)

    return [
        MoeContestant(
            f"humming-{mode.split('_')[0]}{'-pdl' if overlap else ''}",
            precision,
            partial(bind, mode, overlap),
        )
        for mode, overlap in ways
    ]


def all_for(experts: Experts, slot_counts: Sequence[int]) -> list[MoeContestant]:
    contestants = [ours(experts, "a16"), grouped_mm(experts), *humming(experts, "a16", slot_counts)]
    contestants.append(ours(experts, "a8"))
    if experts.up.format == "mxfp4":  # Humming doesn't take NVFP4 with FP8 activations.
        contestants += humming(experts, "a8", slot_counts)
    return contestants
