"""Describe what a Dataset holds, so that a resume can tell it from another of its size."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from treadle.data.arrays import open_reader
from treadle.data.digests import describe_array, digest, spread
from treadle.data.memory import tensors_of
from treadle.data.source import Settings
from treadle.generators import Generator, is_private
from treadle.randomness import seeded

HASHED_SAMPLES = 8
HASHED_TYPES = (torch.Tensor, np.ndarray, np.generic, int, float, str)
# Deep enough for a Subset of a Dataset with a chain of augmentations.
SEARCH_DEPTH = 5
SEARCHED_ITEMS = 32


def describe_content(dataset: Any, settings: Settings) -> dict[str, Any]:
    """Describe a Dataset's tensors, or else a few of its samples if they are always the same."""
    if tensors := tensors_of(dataset):
        readers = [open_reader(each, f"{settings.name}[{at}]") for at, each in enumerate(tensors)]
        return {key: value for reader in readers for key, value in describe_array(reader).items()}
    if isinstance(dataset, IterableDataset) or any(map(_has_memory, _reachable(dataset))):
        return {}
    try:
        clone = twin_of(dataset)
        first, second = _read(clone, settings), _read(clone, settings)
    except Exception:  # It may take other keys than numbers, or work in a loader's workers only.
        return {}
    return {f"content of {settings.name}": first} if first == second else {}


def _read(dataset: Any, settings: Settings) -> str:
    rows = spread(len(dataset), HASHED_SAMPLES).tolist()
    with seeded(0, settings.device):  # So random augmentation gives the same samples.
        return digest([digest(dataset[row], HASHED_TYPES) for row in rows], (str,))


def twin_of(dataset: Any) -> Any:
    """Give a shallow copy, which keeps to itself a file that it opens before the workers fork."""
    clone = copy.copy(dataset)
    if "dataset" in getattr(clone, "__dict__", ()):
        vars(clone)["dataset"] = twin_of(clone.dataset)
    return clone


def _reachable(value: Any, depth: int = SEARCH_DEPTH) -> Iterator[Any]:
    """Yield an object, and what it holds in its attributes and lists."""
    yield value
    listed = isinstance(value, (list, tuple))
    inner = value if listed else list(getattr(value, "__dict__", {}).values())
    for item in inner[:SEARCHED_ITEMS] if depth else ():
        yield from _reachable(item, depth - 1)


def private_generators(holders: list[Any]) -> list[Generator]:
    """List the random generators that these hold, each once. A list of samples has none."""
    held = (each for one in holders if not isinstance(one, list) for each in _reachable(one))
    return list(dict.fromkeys(filter(is_private, held)))


def _has_memory(value: Any) -> bool:
    """Tell whether samples may depend on the epoch, or on a generator that no seed reaches."""
    return isinstance(value, Generator) or hasattr(type(value), "set_epoch")
