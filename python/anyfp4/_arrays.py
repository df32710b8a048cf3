"""One way to handle torch tensors and NumPy arrays. Torch is used only if the caller has it."""

import functools
import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a torch.Tensor or a numpy.ndarray

# The values of anyfp4_dtype.
FLOAT_DTYPES = {"bfloat16": 0, "float16": 1, "float32": 2}
ID_DTYPES = {"int32": 3, "int64": 4}


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def require_array(name: str, value: object) -> None:
    if not (is_tensor(value) or isinstance(value, np.ndarray)):
        raise TypeError(
            f"{name} must be a torch tensor or a NumPy array, not {type(value).__name__}"
        )


# Spelling a dtype or a device takes a microsecond, and every call of a layer needs several.
@functools.cache
def _name_of(dtype_or_device: object) -> str:
    return str(dtype_or_device).removeprefix("torch.")


def dtype_name(array: Array) -> str:
    """Spelled alike for both kinds. A NumPy dtype of the other byte order matches no name."""
    return _name_of(array.dtype)


def dtype_code(name: str, array: Array, allowed: dict[str, int]) -> int:
    code = allowed.get(dtype_name(array))
    if code is None:
        raise TypeError(f"{name} must be {' or '.join(allowed)}, not {dtype_name(array)}")
    return code


def require_dtype_of_x(x: Array, name: str, array: Array) -> None:
    if dtype_name(array) != dtype_name(x):
        raise TypeError(f"{name} must be {x.dtype}, as x is, not {array.dtype}")


def device_of(array: Array) -> str:
    return "cpu" if isinstance(array, np.ndarray) else _name_of(array.device)


def require_on(device: str, name: str, array: Array) -> None:
    require_array(name, array)
    if device_of(array) != device:
        raise ValueError(
            f"{name} is on {device_of(array)}, but the layer is on {device}; "
            "move it, or make the layer with another device="
        )


def address(array: Array) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())


def contiguous(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        return np.require(array, requirements=["C", "A"])
    return array.contiguous()


def is_contiguous(array: Array) -> bool:
    return bool(
        array.flags.c_contiguous if isinstance(array, np.ndarray) else array.is_contiguous()
    )


def require_writable(name: str, array: Array) -> None:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"{name} is read-only")


def byte_strides(array: Array) -> list[int]:
    if isinstance(array, np.ndarray):
        return list(array.strides)
    return [step * array.itemsize for step in array.stride()]


def row_stride(array: Array, alignment: int) -> int | None:
    """The distance in elements between the rows of [..., width].

    None unless the rows are dense, evenly spaced, apart, and at multiples of `alignment` bytes.
    """
    size = array.itemsize
    width = int(array.shape[-1])
    row_bytes = width * size
    if not is_contiguous(array):
        strides = byte_strides(array)
        if width > 1 and strides[-1] != size:
            return None
        outer = [(n, step) for n, step in zip(array.shape[:-1], strides, strict=False) if n > 1]
        if any(step != n * inner for (_, step), (n, inner) in zip(outer, outer[1:], strict=False)):
            return None
        row_bytes = outer[-1][1] if outer else row_bytes
    if row_bytes < width * size or row_bytes % alignment or address(array) % alignment:
        return None
    return int(row_bytes // size)


def empty_like(array: Array, shape: tuple[int, ...], dtype: str | None = None) -> Array:
    if isinstance(array, np.ndarray):
        return np.empty(shape, dtype or array.dtype)
    if dtype is None:
        return array.new_empty(*shape)  # torch takes longer to parse a tuple.
    return array.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))


def fresh_copy(array: Array) -> Array:
    """Contiguous, and aligned as every new allocation is."""
    if isinstance(array, np.ndarray):
        return np.array(array, order="C")
    return array.new_empty(array.shape).copy_(array)


def in_rows(array: Array, alignment: int) -> tuple[Array, int]:
    """It and its `row_stride` or, if it has none, a copy and the copy's."""
    if stride := row_stride(array, alignment):
        return array, stride
    return fresh_copy(array), array.shape[-1]


def current_stream(array: Array) -> int:
    if isinstance(array, np.ndarray) or not array.is_cuda:
        return 0
    # What torch's own compiled code calls. The public function builds an object each time.
    return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(array.get_device()))


def to_numpy(name: str, value: object, dtype: type[np.generic]) -> Array:
    """A host copy of a few numbers."""
    tensor: Array = value
    if is_tensor(tensor):
        tensor = tensor.detach().cpu()
        value = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    given = np.asarray(value)
    if given.dtype.kind not in ("iu" if np.issubdtype(dtype, np.integer) else "iufV"):
        raise TypeError(f"{name} can't hold {given.dtype}")
    return given.astype(dtype)
