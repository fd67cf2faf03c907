"""Checksums by which a resume tells its data from other data."""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.data.arrays import Reader, from_numpy
from treadle.data.tables import NUMERIC_KINDS
from treadle.nested import leaves

HASHED_VALUES = 2**23
# Rows are read in pieces that stay in the CPU's cache.
BLOCK_VALUES = 2**16


def tensor_bytes(tensor: Tensor) -> memoryview:
    """Give the values of a tensor of any type and layout, to be hashed. They may be no copy."""
    dense = tensor.detach().cpu().to_dense().resolve_conj().contiguous()
    # An axis of length one may have any stride, which a view as bytes would refuse.
    flat = dense.as_strided((dense.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data if flat.numel() else memoryview(b"")


def spread(rows: int, count: int) -> Tensor:
    """Give `count` row numbers, evenly from the first to the last; all, if there are no more."""
    if rows <= count:
        return torch.arange(rows, device="cpu")
    return torch.arange(count, device="cpu") * (rows - 1) // max(count - 1, 1)


def describe_array(reader: Reader) -> dict[str, Any]:
    """Give an array's shape, its type and a checksum of its values."""
    hashed = reader.basis or reader
    width = max(hashed.width, 1)
    rows = spread(hashed.shape[0], max(HASHED_VALUES // width, 1))
    checksum = 0
    for index in rows.split(max(BLOCK_VALUES // width, 1)):
        values = hashed.take(index)
        checksum = zlib.crc32(tensor_bytes(values), checksum)
    return {
        f"shape of {reader.name}": list(reader.shape),
        f"type of {reader.name}": str(values.dtype).removeprefix("torch."),
        f"content of {reader.name}": f"{checksum:08x}",
    }


def digest(value: Any, kinds: tuple[type, ...] = (Tensor, np.ndarray)) -> str:
    """Give a checksum of the instances of `kinds` in a sample or a batch."""
    checksum = 0
    for leaf in leaves(value, kinds):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in NUMERIC_KINDS:
            checksum = zlib.crc32(tensor_bytes(from_numpy(leaf)), checksum)
        elif isinstance(leaf, Tensor):
            checksum = zlib.crc32(tensor_bytes(leaf), checksum)
        elif not isinstance(leaf, np.ndarray):
            checksum = zlib.crc32(str(leaf).encode(errors="replace"), checksum)
    return f"{checksum:08x}"
