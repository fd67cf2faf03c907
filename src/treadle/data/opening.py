"""Tell the forms of data apart, and open the source for each."""

import os
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from treadle.data.arrays import imported_types, is_array, is_numbers
from treadle.data.counting import ARRAYS
from treadle.data.datasets import (
    DEFAULT_BATCH_SIZE,
    Batches,
    DatasetSource,
    IterableDatasetSource,
    is_map_style,
)
from treadle.data.loaders import open_loader
from treadle.data.memory import MemorySource, TensorDatasetSource, tensors_of
from treadle.data.shard_marks import unmarked
from treadle.data.source import Settings, Source
from treadle.data.streams import IteratorSource, is_one_shot
from treadle.data.windows import Windows
from treadle.errors import DataError, SettingError
from treadle.nested import leaves


def open_source(
    data: Any,
    *,
    name: str,
    batch_size: int | Literal["auto"] | None = "auto",
    shuffle: bool = False,
    training: bool = False,
    seed: int = 0,
    device: torch.device,
    dtype: torch.dtype,
    keep_float64: bool = False,
    window: int = 1,
    exact: Callable[[Any], Any] | None = None,
    unknown_roles: bool = False,
) -> Source:
    """Check `data`, and give the source of its batches.

    Args:
        data: Arrays (alone or in tuples and dicts), a Dataset, `Batches`, or an iterable of
            batches.
        name: The argument that errors name.
        batch_size: `"auto"` is 64, or as the data is batched; `None` is the whole set.
        shuffle: Whether each epoch has a new order. Streams and batched data keep their own.
        training: Whether a last batch of one sample joins the batch before it.
        seed: Decides the order, and every random draw made while loading.
        device: Where batches go.
        dtype: The type that floating values take.
        keep_float64: Whether float64 values stay so, for a transform that narrows them itself.
        window: How many of the latest batches `samples_in` may be asked about.
        exact: Returns the part of a batch whose float64 values stay so in any case.
        unknown_roles: Whether nobody knows which parts are the model's inputs. Then float64 values
            that rounding would ruin are refused.

    >>> data = np.zeros((5, 3)), [0, 1, 0, 1, 1]
    >>> cpu = torch.device("cpu")
    >>> source = open_source(data, name="train", batch_size=3, device=cpu, dtype=torch.float32)
    >>> [target for _, target in source.epoch(0)]
    [tensor([0, 1, 0]), tensor([1, 1])]
    """
    data, size = unmarked(data), _check_size(batch_size)
    settings = Settings(
        name, size, shuffle, training, seed, device, dtype, keep_float64, window, exact,
        unknown_roles,
    )  # fmt: skip
    if is_in_memory(data) or isinstance(data, Windows):
        return MemorySource(data, settings)
    _check_form(data, name)
    if is_batched(data):
        if batch_size != "auto":
            raise SettingError(
                f"batch_size={batch_size!r} was given, but `{name}` is already batched (it is a "
                f"{type(data).__name__}). Leave batch_size out, or pass arrays or a Dataset."
            )
        if is_one_shot(data):
            return IteratorSource(data, settings)
        if not isinstance(data, Batches):
            return open_loader(data, settings)

    batches = data if isinstance(data, Batches) else Batches(data)
    if isinstance(batches.dataset, IterableDataset):
        return IterableDatasetSource(batches, settings)
    plain = batches.collate is None and batches.batch_sampler is None and not batches.workers
    if plain and tensors_of(batches.dataset):
        return TensorDatasetSource(batches.dataset, settings)
    return DatasetSource(batches, settings)


def is_in_memory(data: Any) -> bool:
    """Tell whether `data` is an array, or tuples and dicts that should hold arrays."""
    return (
        isinstance(data, (tuple, Mapping))
        or is_array(data)
        or (isinstance(data, list) and is_numbers(data) and not leaves(data[0], ARRAYS))
    )


def is_batched(data: Any) -> bool:
    """Tell whether `data` decides its own batches, and so takes no batch size.

    >>> is_batched((torch.zeros(4, 2), torch.zeros(4))), is_batched([(torch.zeros(4, 2),)])
    (False, True)
    """
    data = unmarked(data)
    if isinstance(data, Batches):
        return data.batch_sampler is not None
    if is_in_memory(data) or isinstance(data, IterableDataset):
        return False
    return isinstance(data, list) or not is_map_style(data)


def _check_size(batch_size: Any) -> int | None:
    if batch_size is None:
        return None
    if isinstance(batch_size, str) and batch_size == "auto":
        return DEFAULT_BATCH_SIZE
    if (
        isinstance(batch_size, Integral)
        and not isinstance(batch_size, bool)
        and int(batch_size) > 0
    ):
        return int(batch_size)
    raise SettingError(
        f'batch_size={batch_size!r} must be a whole number above 0, "auto", or None for the '
        "whole set."
    )


def _check_form(data: Any, name: str) -> None:
    if isinstance(data, list):
        _check_list(data, name)
    elif isinstance(data, (str, bytes, os.PathLike)):
        raise DataError(f"`{name}` is the text or path {data!r:.60}. Load the data, and pass that.")
    elif isinstance(data, imported_types("torch_geometric.data", "Data", "HeteroData")):
        raise DataError(f"`{name}` is one graph. To use it as one batch, pass [{name}].")
    elif isinstance(data, Dataset) and not (is_map_style(data) or isinstance(data, Iterable)):
        raise DataError(f"`{name}` is a {type(data).__name__} with no __len__. Give it one.")
    elif not (isinstance(data, (Batches, Iterable)) or is_map_style(data)):
        raise DataError(
            f"`{name}` is {data!r:.60} ({type(data).__name__}), which is not data. Pass (inputs, "
            "target) as arrays or DataFrames, a Dataset, a DataLoader or an iterable of batches."
        )


def _check_list(data: list[Any], name: str) -> None:
    if not data:
        raise DataError(f"`{name}` is an empty list. Pass at least one batch.")
    if is_array(data[0]):
        raise DataError(
            f"`{name}` is a list of {len(data)} bare arrays, which is ambiguous. For inputs and a "
            "target, pass a tuple (x, y); for batches, a list of tuples [(x1,), (x2,)]; for "
            "samples, stack them into one array."
        )
    if _looks_like_sample(data[0]):
        raise DataError(
            f"`{name}` is a list, which is read as batches, but its items look like single "
            f"samples. Pass td.Batches({name}) to have them batched. If they are batches, pass "
            f"DataLoader({name}, batch_size=None)."
        )


def _looks_like_sample(item: Any) -> bool:
    values = leaves(item, (*ARRAYS, int, float, np.generic))
    shapes = [value.shape for value in values if getattr(value, "ndim", 0)]
    flat = all(len(shape) == 1 for shape in shapes)
    if len(shapes) < len(values):  # A lone number, as a label is; but labels may be in a list.
        listed = any(is_numbers(part) for part in _fields(item) if isinstance(part, list))
        return not shapes or (not listed and (flat or len(shapes) == 1))
    return isinstance(item, str) or (flat and len(shapes) == 2 and shapes[0] != shapes[1])


def _fields(item: Any) -> Iterable[Any]:
    if isinstance(item, Mapping):
        return item.values()
    return item if isinstance(item, (tuple, list)) else ()
