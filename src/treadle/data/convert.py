"""Bring a batch to the device and the floating type of the model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from treadle.data.arrays import from_numpy, open_reader, pandas_types, sparse_types, widen
from treadle.data.source import Settings
from treadle.data.tables import NUMERIC_KINDS
from treadle.data.transfers import send
from treadle.nested import map_leaves


def place(tensor: Tensor, settings: Settings, copy: bool = False) -> Tensor:
    """Move a tensor to the device. A floating one also takes the model's type."""
    kept = settings.keep_float64 and tensor.dtype == torch.float64 and settings.device.type != "mps"
    dtype = settings.dtype if tensor.is_floating_point() and not kept else tensor.dtype
    if settings.device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
        return send(tensor, settings.device, dtype)
    return tensor.to(settings.device, dtype, copy=copy)


def convert_batch(batch: Any, settings: Settings) -> Any:
    """Copy each array in a batch that user code made to the device; pass the rest through.

    The copy keeps a model that works in place away from the user's memory, and an earlier batch
    safe from a stream that fills one buffer again and again.
    """

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            # Its own `to` knows that the batch sizes stay on the CPU.
            packed: Any = leaf._replace(data=convert(leaf.data))
            return packed.to(settings.device)
        if isinstance(leaf, np.ndarray):
            if leaf.dtype.kind not in NUMERIC_KINDS:
                return leaf
            leaf = from_numpy(leaf)
        elif not isinstance(leaf, Tensor):
            reader = open_reader(leaf, settings.name)
            leaf = reader.take(torch.arange(reader.shape[0], device="cpu"))
        return place(widen(leaf.detach()), settings, copy=True)

    kinds = (Tensor, np.ndarray, PackedSequence, *pandas_types(), *sparse_types())
    return map_leaves(convert, tuple(batch) if type(batch) is list else batch, kinds)
