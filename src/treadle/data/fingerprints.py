"""Fingerprint data with checksums, so that a resume can detect that it has changed.

Runs store these keys and checksums. Changing either makes their data look different.
"""

import copy
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from treadle.data.arrays import Reader, from_numpy, open_reader, tensors_of
from treadle.data.source import Settings
from treadle.data.tables import NUMERIC_KINDS
from treadle.generators import Generator, is_private
from treadle.nested import leaves
from treadle.randomness import seeded

# A key that runs of earlier versions do not have.
TABLE_CHECKSUM = "checksum of the table"
HASHED_SAMPLES = 8
HASHED_TYPES = (torch.Tensor, np.ndarray, np.generic, int, float, str)
# Deep enough for a Subset of a Dataset with a chain of augmentations.
SEARCH_DEPTH = 5
SEARCHED_ITEMS = 32


HASHED_VALUES = 2**23
# Rows are read in blocks that fit the CPU cache.
BLOCK_VALUES = 2**16


def tensor_bytes(tensor: Tensor) -> memoryview:
    """Return the bytes of a tensor of any dtype and layout. They may share its memory."""
    dense = tensor.detach().cpu().to_dense().resolve_conj().contiguous()
    # An axis of length one may have any stride, which a view as bytes would refuse.
    flat = dense.as_strided((dense.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data if flat.numel() else memoryview(b"")


def spread(rows: int, count: int) -> Tensor:
    """Return `count` evenly spaced row indices, or all of them if there are no more."""
    if rows <= count:
        return torch.arange(rows, device="cpu")
    return torch.arange(count, device="cpu") * (rows - 1) // max(count - 1, 1)


def describe_array(reader: Reader) -> dict[str, Any]:
    """Return an array's shape, dtype and checksum."""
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
    """Return a checksum of the instances of `kinds` in a sample or batch."""
    checksum = 0
    for leaf in leaves(value, kinds):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in NUMERIC_KINDS:
            checksum = zlib.crc32(tensor_bytes(from_numpy(leaf)), checksum)
        elif isinstance(leaf, Tensor):
            checksum = zlib.crc32(tensor_bytes(leaf), checksum)
        elif not isinstance(leaf, np.ndarray):
            checksum = zlib.crc32(str(leaf).encode(errors="replace"), checksum)
    return f"{checksum:08x}"


def describe_content(dataset: Any, settings: Settings) -> dict[str, Any]:
    """Fingerprint a Dataset's tensors, or else a few samples if loading is deterministic."""
    if tensors := tensors_of(dataset):
        readers = [open_reader(each, f"{settings.name}[{at}]") for at, each in enumerate(tensors)]
        return {key: value for reader in readers for key, value in describe_array(reader).items()}
    if isinstance(dataset, IterableDataset) or any(map(_is_stateful, _reachable(dataset))):
        return {}
    try:
        clone = shallow_copy(dataset)
        first, second = _sample_digest(clone, settings), _sample_digest(clone, settings)
    except Exception:  # It may take other keys than numbers, or work in a loader's workers only.
        return {}
    return {f"content of {settings.name}": first} if first == second else {}


def with_newer_keys(stored: Any, found: Any) -> Any:
    """Return a stored fingerprint, with any key of `found` that its version did not record."""
    if isinstance(stored, list) and isinstance(found, list) and len(stored) == len(found):
        return list(map(with_newer_keys, stored, found))
    if not (isinstance(stored, dict) and isinstance(found, dict)):
        return stored
    newer = {key: found[key] for key in found if key == TABLE_CHECKSUM}
    return newer | {key: with_newer_keys(each, found.get(key)) for key, each in stored.items()}


def _sample_digest(dataset: Any, settings: Settings) -> str:
    rows = spread(len(dataset), HASHED_SAMPLES).tolist()
    with seeded(0, settings.device):  # So random augmentation gives the same samples.
        return digest([digest(dataset[row], HASHED_TYPES) for row in rows], (str,))


def shallow_copy(dataset: Any) -> Any:
    """Return a shallow copy, so that a file opened lazily is not inherited by forked workers."""
    clone = copy.copy(dataset)
    if "dataset" in getattr(clone, "__dict__", ()):
        vars(clone)["dataset"] = shallow_copy(clone.dataset)
    return clone


def _reachable(value: Any, depth: int = SEARCH_DEPTH) -> Iterator[Any]:
    """Yield `value` and the objects reachable through its attributes and lists."""
    yield value
    listed = isinstance(value, (list, tuple))
    inner = value if listed else list(getattr(value, "__dict__", {}).values())
    for item in inner[:SEARCHED_ITEMS] if depth else ():
        yield from _reachable(item, depth - 1)


def private_generators(holders: list[Any]) -> list[Generator]:
    """Return the distinct non-global RNGs in `holders`. Lists of samples are not searched."""
    held = (each for one in holders if not isinstance(one, list) for each in _reachable(one))
    return list(dict.fromkeys(filter(is_private, held)))


def _is_stateful(value: Any) -> bool:
    """Return whether samples may depend on the epoch, or on an RNG that seeding does not reach."""
    return isinstance(value, Generator) or hasattr(type(value), "set_epoch")
