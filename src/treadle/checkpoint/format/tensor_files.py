"""Write and read safetensors files."""

import ctypes
import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.distributed.dtensor import is_sharded, whole
from treadle.errors import RunError
from treadle.internals.copy_on_write import address

DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def holds_values(tensor: Tensor) -> bool:
    """Return whether a tensor is a plain or a sharded one: not meta, lazy, quantized or nested."""
    if is_sharded(tensor):
        return tensor.dtype in DTYPE_NAMES
    return not (
        torch.nn.parameter.is_lazy(tensor)
        or tensor.is_meta
        or tensor.is_quantized
        or tensor.is_nested
        or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    )


def fits_safetensors(value: object) -> bool:
    """Return whether `value` is a tensor that a safetensors file can hold as it is."""
    return (
        isinstance(value, Tensor)
        and holds_values(value)
        and value.layout == torch.strided
        and value.dtype in DTYPE_NAMES
    )


def raw_bytes(tensor: Tensor) -> Tensor:
    """Return a tensor's values in row-major order as flat bytes on the CPU, or a view of them."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # `reshape` may keep any stride on a tensor of one element, which `view` would refuse.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def as_buffer(tensor: Tensor) -> Any:
    """Return `raw_bytes` as a buffer to read. `numpy()` would make a lazy copy real."""
    raw = raw_bytes(tensor)
    if not raw.numel():
        return b""
    buffer: Any = (ctypes.c_char * raw.numel()).from_address(address(raw))
    buffer.owner = raw  # Keeps the memory alive.
    return buffer


@contextmanager
def whole_tensors(tensors: Mapping[str, Tensor]) -> Iterator[Iterator[Tensor]]:
    """Yield `values` for `write_tensors`, which all-gather any shards one tensor at a time.

    All ranks enter this together, and take part to the end even if they write nothing, or fail to.
    """
    values = (whole(tensors[name]) for name in _in_file_order(tensors))
    try:
        yield values
    except (OSError, RunError):
        deque(values, 0)
        raise
    deque(values, 0)


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], values: Iterable[Tensor] | None = None
) -> None:
    """Write a safetensors file straight from the tensors' memory, one tensor at a time.

    The library's own writer refuses tied and strided tensors, and first copies all of a GPU's
    tensors to the host.
    """
    names = _in_file_order(tensors)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.numel() * tensor.element_size()
        dtype = DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in values or (tensors[name] for name in names):
            file.write(as_buffer(tensor))


def _in_file_order(tensors: Mapping[str, Tensor]) -> list[str]:
    """Put the widest first, so that every tensor is aligned in the file."""
    return sorted(tensors, key=lambda name: -tensors[name].element_size())


def read_tensors(path: Path, mapped: bool = False) -> dict[str, Tensor]:
    """Read a safetensors file into memory or, for values that are soon copied, memory-map it."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return {name: t if mapped else t.clone() for name, t in load_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise RunError(f"{path} cannot be read as a safetensors file: {error}.") from error
