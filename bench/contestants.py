"""anyfp4 and its peers behind one interface, all made from the same FP4 weights."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import anyfp4
import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from measure import Call
from weights import Tensor, Weights, cold

LARGEST_FP8 = 448


@dataclass
class Contestant:
    name: str
    precision: str
    # Given x and out, returns one call for each copy of the weights.
    bind: Callable[[Tensor, Tensor], list[Call]]


def ours(weights: Weights, precision: str) -> Contestant:
    layers = [anyfp4.Linear(weights.ours(), precision) for _ in cold(weights.codes)]

    def bind(x: Tensor, out: Tensor) -> list[Call]:
        workspace = x.new_empty(layers[0].workspace_bytes(len(x)), dtype=torch.uint8)
        return [partial(layer, x, out=out, workspace=workspace) for layer in layers]

    return Contestant("anyfp4", precision, bind)


def cublas_bf16(dense: Tensor) -> Contestant:
    weight = dense.bfloat16()
    copies = [weight.clone().T for _ in cold(weight)]
    return Contestant(
        "cublas", "a16", lambda x, out: [partial(torch.mm, x, copy, out=out) for copy in copies]
    )


def cublas_fp8(dense: Tensor) -> Contestant:
    """The GEMM alone, in its fastest mode: x is quantized before the clock starts."""

    def quantize(values: Tensor) -> tuple[Tensor, Tensor]:
        scale = values.abs().max().float() / LARGEST_FP8
        return (values / scale).to(torch.float8_e4m3fn), scale

    weight, weight_scale = quantize(dense)
    copies = [weight.clone().T for _ in cold(weight)]

    def bind(x: Tensor, out: Tensor) -> list[Call]:
        x8, x_scale = quantize(x)
        multiply = partial(torch._scaled_mm, out_dtype=out.dtype, use_fast_accum=True, out=out)
        return [partial(multiply, x8, copy, x_scale, weight_scale) for copy in copies]

    return Contestant("cublas", "a8", bind)


def humming_layer(weights: Weights, precision: str) -> HummingLayer:
    config = {"dtype": "float4e2m1", "group_size": weights.block, "scale_dtype": "float8e8m0"}
    tensors = {"weight": weights.codes.view(torch.int32), "weight_scale": weights.scales}
    if weights.format == "nvfp4":
        config |= {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
        tensors["weight_scale_2"] = torch.ones(weights.experts or 1)
    layer = HummingLayer(
        weights.rows,
        weights.columns,
        weight_config=config,
        input_config={"dtype": "float8e4m3"} if precision == "a8" else None,
        pad_n_to_multiple=256,  # Its tiles must divide the shape.
        pad_k_to_multiple=128,
        num_experts=weights.experts,
        torch_dtype=torch.bfloat16,
    ).cuda()
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


def humming_tuning(layer: HummingLayer, batches: Sequence[int], dependent_launch: bool) -> str:
    """Its own choice for each batch. Left alone, it would compile those for all other sizes too."""
    choose = partial(get_heuristics_config, layer.humming_config)
    return json.dumps([[m - 1, m, choose(m) | {"use_pdl": dependent_launch}] for m in batches])


def humming(weights: Weights, precision: str, batches: Sequence[int]) -> list[Contestant]:
    layers = [humming_layer(weights, precision) for _ in cold(weights.codes)]

    def bind(dependent_launch: bool, x: Tensor, out: Tensor) -> list[Call]:
        tuning = humming_tuning(layers[0], batches, dependent_launch)
        return [
            partial(layer, x, outputs=out, tuning_config=tuning, use_pdl=dependent_launch)
            for layer in layers
        ]

    return [
        Contestant("humming", precision, partial(bind, False)),
        Contestant("humming-pdl", precision, partial(bind, True)),
    ]


def all_for(weights: Weights, dense: Tensor, batches: Sequence[int]) -> list[Contestant]:
    contestants = [ours(weights, "a16"), cublas_bf16(dense), *humming(weights, "a16", batches)]
    contestants += [ours(weights, "a8"), cublas_fp8(dense)]
    if weights.format == "mxfp4":  # Humming doesn't take NVFP4 with FP8 activations.
        contestants += humming(weights, "a8", batches)
    return contestants
