"""Move a batch to the model's device and cast it to the model's floating-point dtype."""

import dataclasses
from abc import ABC
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from treadle.data.arrays import Reader, from_numpy, open_reader, sparse_types, table_types, widen
from treadle.data.rounding import check_integers
from treadle.data.source import Settings
from treadle.data.tables import NUMERIC_KINDS
from treadle.data.transfers import send
from treadle.nested import leaves, map_leaves


class BatchObject(ABC):  # noqa: B024
    """Matches a custom batch class with a `to` method, such as PyTorch Geometric's `Batch`."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        known = issubclass(kind, (Tensor, tuple, list, Mapping)) or dataclasses.is_dataclass(kind)
        return callable(getattr(kind, "to", None)) and not known


def place(tensor: Tensor, settings: Settings, copy: bool = False, exact: bool = False) -> Tensor:
    """Move a tensor to the device, and cast it if floating. With `exact`, float64 is kept."""
    wanted = exact or settings.keep_float64
    kept = wanted and tensor.dtype == torch.float64 and settings.device.type != "mps"
    dtype = settings.dtype if tensor.is_floating_point() and not kept else tensor.dtype
    if settings.device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
        return send(tensor, settings.device, dtype)
    if dtype == tensor.dtype and tensor.device == settings.device:  # Faster than a no-op `to`.
        return tensor.clone() if copy else tensor
    return tensor.to(settings.device, dtype, copy=copy)


def convert_batch(batch: Any, settings: Settings) -> Any:
    """Copy each array in a user-made batch to the device. Custom objects move by their `to`.

    The copy protects the user's memory from a model that works in place, and an earlier batch from
    a stream that reuses one buffer.
    """
    if settings.device.type != "cpu":
        batch = map_leaves(lambda each: each.to(settings.device), batch, BatchObject)
    exact = exact_parts(batch, settings)
    if type(batch) is tuple:
        return tuple([_convert_item(item, settings, exact) for item in batch])
    return _convert_item(batch, settings, exact)


def exact_parts(batch: Any, settings: Settings) -> Collection[int]:
    """Return the ids of the arrays in a batch that must stay float64."""
    if settings.exact is None:
        return ()
    part = settings.exact(batch)
    if isinstance(part, Tensor):
        found = [part] if part.dtype == torch.float64 else []
    else:
        found = leaves(part, (Tensor, np.ndarray, Reader, *table_types()))
    if not found:
        return ()
    # One array may be both the input and the target.
    every = list(map(id, leaves(batch, tuple({type(each) for each in found}))))
    return {id(each) for each in found if every.count(id(each)) == 1}


def _convert_item(item: Any, settings: Settings, exact: Collection[int]) -> Any:
    if isinstance(item, Tensor):
        return place(widen(item), settings, True, id(item) in exact)
    kinds = (Tensor, np.ndarray, PackedSequence, *table_types(), *sparse_types())
    if not isinstance(item, kinds):
        return map_leaves(lambda leaf: _convert_item(leaf, settings, exact), item, kinds)
    if isinstance(item, PackedSequence):
        # Its own `to` knows that the batch sizes stay on the CPU.
        packed: Any = item._replace(data=_convert_item(item.data, settings, exact))
        return packed.to(settings.device)
    if isinstance(item, np.ndarray):
        numeric = item.dtype.kind in NUMERIC_KINDS
        return place(from_numpy(item), settings, True, id(item) in exact) if numeric else item
    reader = open_reader(item, settings.name)
    values = reader.take(torch.arange(reader.shape[0], device="cpu"))
    if values.is_floating_point() and id(item) not in exact:
        check_integers(item, settings.name, settings)
    return place(values, settings, exact=id(item) in exact)
