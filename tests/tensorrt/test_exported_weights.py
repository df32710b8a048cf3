"""Experts that Edge-LLM's own code has arranged, read in place through the C API."""

import ctypes as c
from pathlib import Path

import anyfp4
import numpy as np
import pytest
from experimental.builder.weight_packing import nvfp4

LIBRARY = c.CDLL(Path(anyfp4.__file__).parents[2] / "src" / "libanyfp4.so")
EXPERTS, HIDDEN, WIDTH, TOKENS = 3, 256, 384, 5
FP32, INT32 = 2, 3


def struct(*fields):
    """Each field is 8 bytes: a number, an array's address, or two of 32 bits."""
    words = np.zeros(len(fields) + 1, np.int64)
    words[0] = words.nbytes
    for index, own in enumerate(fields, 1):
        words[index] = own.ctypes.data if isinstance(own, np.ndarray) else own
    return words


def call(name, *arguments):
    pointers = (own.ctypes if isinstance(own, np.ndarray) else own for own in arguments)
    assert getattr(LIBRARY, name)(*pointers) == 0


def random_matrix(random, rows, columns):
    codes = random.integers(0, 256, (EXPERTS, rows, columns // 2), np.uint8)
    scales = random.integers(0x30, 0x40, (EXPERTS, rows, columns // 16), np.uint8)
    pairs = zip(codes, scales, strict=True)
    return codes, scales, np.stack([nvfp4.decode_modelopt_nvfp4(*own, 1 / 64, 16) for own in pairs])


def exported(codes, scales):
    swizzled = [nvfp4.swizzle_nvfp4_mma_scales(own, *own.shape) for own in scales]
    return np.stack(codes), np.stack(swizzled), np.full(EXPERTS, 1 / 64, np.float32)


@pytest.mark.parametrize("layout", ["interleave", "concat"])
def test_both_orders_of_up_and_gate_rows(layout):
    random = np.random.default_rng(1)
    up, gate = (random_matrix(random, WIDTH, HIDDEN) for _ in range(2))
    down = random_matrix(random, HIDDEN, WIDTH)
    fused = (
        [nvfp4._gated_fc1_rows(*pair, layout) for pair in zip(up[i], gate[i], strict=True)]
        for i in range(2)
    )
    first, second = exported(*fused), exported(*down[:2])
    x = random.standard_normal((TOKENS, HIDDEN), np.float32)
    ids, weights = np.arange(TOKENS, dtype=np.int32) % EXPERTS, np.ones(TOKENS, np.float32)

    layer, cpu = c.c_void_p(), np.frombuffer(b"cpu\0", np.uint8)
    shape = struct(HIDDEN, WIDTH, EXPERTS, layout == "concat")
    call("anyfp4_in_place_create", shape, None, struct(cpu), c.byref(layer))
    out, workspace = np.empty_like(x), np.empty(1 << 20, np.uint8)
    lent = struct(*first), struct(*second)
    arrays = TOKENS, x, 0, out, 0, workspace, workspace.nbytes, 0, 0, FP32
    routing = 1, ids, weights, 0, 0, INT32 | FP32 << 32
    call("anyfp4_layer_run", layer, struct(*arrays, *routing, *lent))
    LIBRARY.anyfp4_layer_destroy(layer)

    def times(matrix, rows):
        return np.einsum("tnk,tk->tn", matrix[ids].astype(np.float64), rows)

    g, u = times(gate[2], x), times(up[2], x)
    expected = times(down[2], g / (1 + np.exp(-g)) * u)
    # An FP32 sum errs by at most a rounding for each term, and SiLU's slope is at most 1.1.
    sizes = 2.2 * times(abs(gate[2]), abs(x)) * times(abs(up[2]), abs(x))
    assert (abs(out - expected) <= (HIDDEN + WIDTH) * 2.0**-24 * times(abs(down[2]), sizes)).all()
