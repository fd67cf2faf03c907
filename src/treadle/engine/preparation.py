"""The pass over the training data that transforms and a task may make before a fit's updates."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from treadle.data.sharded import Replicated, unmarked
from treadle.data.streams import is_one_shot
from treadle.engine.events import overriding
from treadle.engine.fit import FitSettings
from treadle.engine.forward import transformed
from treadle.engine.parts import Parts
from treadle.errors import DataError, TreadleWarning
from treadle.model.provenance import loaded_keys, note_trainer
from treadle.protocols import Transform
from treadle.randomness import derive_seed, seeded


def prepare(parts: Parts, settings: FitSettings) -> None:
    """Show the training data to each transform that asks, and in a first fit to the task."""
    note_trainer(parts.model, parts.status)
    transforms = parts.events.transforms
    readers: list[tuple[Any, tuple[Any, ...], Sequence[Transform]]] = [
        (transform, (), transforms[:index])
        for index, transform in enumerate(transforms)
        if overriding([transform], "prepare")
    ]
    if not parts.status.initialised and getattr(parts.task, "prepare", None) is not None:
        readers.append((parts.task, (parts.model,), transforms))
    for number, (reader, arguments, earlier) in enumerate(readers):
        with (
            torch.no_grad(),
            _keeping_pretrained(parts) if reader is parts.task else nullcontext(),
            seeded(derive_seed(parts.seed, "prepare", number), parts.device),
            closing(_Batches(parts, settings, earlier, type(reader).__name__)) as batches,
        ):
            reader.prepare(*arguments, batches)
    if readers:  # An accelerator's sums need not come out alike.
        parts.strategy.broadcast_weights()
    parts.status.initialised = True


@contextmanager
def _keeping_pretrained(parts: Parts) -> Iterator[None]:
    """Put back what the block changes of the tensors that were loaded, trained or frozen."""
    loaded, frozen = set(loaded_keys(parts.model)), parts.modes.frozen
    kept = [
        (key, module, name, tensor.clone())
        for path, module in parts.model.named_modules()
        for name, tensor in (*module.named_parameters("", False), *module.named_buffers("", False))
        if (key := f"{path}.{name}".removeprefix(".")) in loaded or path in frozen
        if not torch.nn.parameter.is_lazy(tensor)
    ]
    changed = []
    try:
        yield
    finally:
        for key, module, name, old in kept:
            tensor = getattr(module, name)
            if tensor.shape == old.shape and not torch.equal(tensor, old):
                tensor.copy_(old)
                changed.append(key)
    if changed:
        warnings.warn(
            f"The task's prepare changed {changed!s:.200}, which were loaded, trained or frozen, "
            "so they have been put back. To initialise them all the same, call prepare yourself "
            "before the first fit.",
            TreadleWarning,
            stacklevel=2,
        )


class _Batches:
    """The training batches, read through sources of their own so that the fit's is untouched."""

    def __init__(
        self, parts: Parts, settings: FitSettings, transforms: Sequence[Transform], reader: str
    ) -> None:
        self._parts, self._settings, self._reader = parts, settings, reader
        self._transforms = overriding(transforms, "on_batch")
        self._passes = ExitStack()  # A reader may leave one unfinished.

    def __iter__(self) -> Iterator[Any]:
        parts, settings = self._parts, self._settings
        whole, data = Replicated(settings.train), unmarked(settings.train)
        if is_one_shot(data):
            raise DataError(
                f"{self._reader}.prepare reads the training data before the fit, but `train` is a "
                f"{type(data).__name__}, which can be read only once. Pass something re-iterable: "
                "a list, a DataLoader, or an object with __iter__."
            )
        # A loader begins afresh by itself, but a stream that keeps its position would not.
        if hasattr(data, "load_state_dict") and not isinstance(data, DataLoader):
            self._passes.callback(data.load_state_dict, copy.deepcopy(data.state_dict()))
        source = parts.shard(whole, "train", settings.batch_size, settings.shuffle)
        batches: Iterator[Any] = self._passes.enter_context(closing(source.once()))
        if source.batches is None and settings.steps is not None:  # It may have no end.
            batches = islice(batches, max(settings.steps, 1) * parts.accumulate)
        return (transformed(batch, self._transforms, False) for batch in batches)

    def close(self) -> None:
        self._passes.close()
