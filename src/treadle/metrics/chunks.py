"""Concatenate batches into larger chunks, and buffer them for metrics that need the whole set."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from treadle.errors import DataError
from treadle.metrics.accumulator import Accumulator, Chunk, OutputSpec
from treadle.nested import leaves, map_leaves, sequence_like


class PredictionBuffer(Accumulator):
    """All predictions and targets, on the CPU.

    Attributes:
        checks: Called after the first chunk, so that an unusable input fails before a whole epoch.
    """

    def __init__(self, spec: OutputSpec) -> None:
        super().__init__(spec)
        self.checks: list[Callable[[PredictionBuffer], object]] = []

    @property
    def chunks(self) -> list[Chunk]:
        return self.state.setdefault("pieces", [])

    def add(self, prediction: Any, target: Any) -> None:
        self.chunks.append(map_leaves(Tensor.cpu, (prediction, target)))
        if len(self.chunks) == 1 and self.spec.scores is None:
            for check in self.checks:
                check(self)

    def state_dict(self) -> dict[str, Any]:
        return {"pieces": plain(self.chunks)}


def merge_batches(batches: Sequence[Chunk]) -> list[Chunk]:
    """Concatenate consecutive tensor batches that differ only in their number of samples."""
    chunks: list[Chunk] = []
    for signature, group in groupby(batches, _signature):
        run = list(group)
        if signature is None or len(run) == 1:
            chunks += run
        else:
            predictions, targets = zip(*run, strict=True)
            chunks.append((_concatenate(predictions), _concatenate(targets)))
    return chunks


def _signature(batch: Chunk) -> object:
    prediction, target = batch
    if not (isinstance(prediction, Tensor) and isinstance(target, Tensor)):
        return None
    first, second = tuple(prediction.shape), tuple(target.shape)  # Faster to slice than a Size.
    if not first or not second or first[0] != second[0]:
        return None
    return first[1:], second[1:], prediction.dtype, target.dtype


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    # Batches that came from a checkpoint may be on another device than the latest.
    device = tensors[-1].device
    if tensors[0].device != device:
        tensors = [tensor.to(device) for tensor in tensors]
    return torch.cat(list(tensors))


def join(parts: Sequence[Any]) -> Any:
    """Concatenate one value from each batch, with the structure of the last.

    Axes whose length varies between the batches are flattened into the first.

    >>> join([{"scores": torch.ones(2, 5, 3)}, {"scores": torch.ones(1, 4, 3)}])["scores"].shape
    torch.Size([14, 3])
    """
    last = parts[-1]
    if isinstance(last, Tensor):
        return _join_tensors(parts)
    if dataclasses.is_dataclass(last) and not isinstance(last, type):
        return dataclasses.replace(last, **join([_fields(part) for part in parts]))
    if isinstance(last, Mapping):
        return {key: join([part[key] for part in parts]) for key in last}
    if not isinstance(last, (tuple, list)):
        return None if last is None else list(parts)
    if not leaves(last):  # Such as a string for each sample.
        return [item for part in parts for item in part]
    if len(lengths := {len(part) for part in parts}) > 1:
        raise DataError(
            f"Batches hold lists of {min(lengths)} and of {max(lengths)} items, which cannot be "
            "joined for a metric function. Stack them into a tensor, or use a torchmetrics object."
        )
    return sequence_like(last, [join(column) for column in zip(*parts, strict=True)])


def unsqueeze_to(parts: Sequence[Tensor], rank: int) -> list[Tensor]:
    """Restore the batch axis that a model which squeezes its output drops for a batch of one."""
    return [part if part.ndim == rank else part[(None,) * (rank - part.ndim)] for part in parts]


def _join_tensors(parts: Sequence[Tensor]) -> Tensor:
    rank = max(1, *(part.ndim for part in parts))
    parts = unsqueeze_to(parts, rank)
    if varying := [axis for axis in range(1, rank) if len({p.shape[axis] for p in parts}) > 1]:
        front = list(range(1, len(varying) + 1))
        parts = [part.movedim(varying, front).flatten(0, len(varying)) for part in parts]
    return upcast_half(torch.cat(list(parts)))


def _fields(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return value
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}


def plain(value: Any) -> Any:
    """Convert dataclasses and named tuples to the dicts and tuples that a checkpoint can store."""
    value = _fields(value)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)(plain(item) for item in value)
    return value


def upcast_half(tensor: Tensor) -> Tensor:
    """Cast float16 and bfloat16 to float32."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def double(tensor: Tensor) -> Tensor:
    """Cast to float64, which MPS lacks, and make contiguous: strides affect how sums round."""
    return (tensor.cpu() if tensor.is_mps else tensor).double().contiguous()


def same_squeezed_shape(prediction: Tensor, target: Tensor) -> bool:
    """Return whether the shapes are equal apart from axes of length one."""
    return prediction.squeeze().shape == target.squeeze().shape and (
        prediction.ndim != target.ndim or prediction.shape[:1] == target.shape[:1]
    )


def align(prediction: Any, target: Any) -> Chunk:
    """Reshape `(N, 1)` against `(N,)`, and the like, to the shorter shape to avoid broadcasting."""
    tensors = isinstance(prediction, Tensor) and isinstance(target, Tensor)
    if not tensors or not same_squeezed_shape(prediction, target):
        return prediction, target
    shape = min(prediction.shape, target.shape, key=len) or (1,)
    return prediction.reshape(shape), target.reshape(shape)
