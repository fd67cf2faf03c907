"""Add up many tensors and a few numbers over the processes, in one exchange."""

from collections.abc import Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor

from treadle.internals import copy_each
from treadle.process_group import Group


class Bucket:
    """One flat buffer, with a place laid out like each of `models` and `extra` for numbers.

    >>> bucket = Bucket({"a": torch.ones(2), "b": torch.ones(1)}, 1, torch.device("cpu"))
    >>> bucket.all_reduce(Group(), {"a": torch.tensor([1.0, 2.0])}, 3.0, [7.0])
    [7.0]
    >>> bucket.results(divisor=2.0)
    {'a': tensor([1.5000, 3.0000])}
    """

    def __init__(self, models: Mapping[str, Tensor], extra: int, device: torch.device) -> None:
        self._types = {name: model.dtype for name, model in models.items()}
        dtype = reduce(torch.promote_types, self._types.values(), torch.float32)
        sizes = [model.numel() for model in models.values()]
        self._flat = torch.zeros(sum(sizes) + len(sizes) + extra, dtype=dtype, device=device)
        self._body, self._tail = self._flat.split([sum(sizes), len(sizes) + extra])
        # A fused optimizer walks a gradient and its parameter in memory order.
        self.places = {
            name: piece.as_strided(model.shape, torch.empty_like(model, device="meta").stride())
            for (name, model), piece in zip(models.items(), self._body.split(sizes), strict=True)
        }
        self.places = {name: place.detach() for name, place in self.places.items()}
        self._host = self._tail.cpu()
        self._written = self._host.numpy()  # NumPy takes a list in far faster than torch.
        self._present: list[float] = []

    def all_reduce(
        self, group: Group, tensors: Mapping[str, Tensor], factor: float, numbers: Sequence[float]
    ) -> list[float]:
        """Add up `factor` times the tensors (any may be missing), and give the numbers' sums."""
        if len(tensors) < len(self.places):
            self._body.zero_()
        if tensors:
            copy_each([self.places[name] for name in tensors], list(tensors.values()))
            if factor != 1:
                self._body.mul_(factor)
        own = [*(name in tensors for name in self.places), *numbers]
        self._written[:] = own
        if self._host is not self._tail:
            self._tail.copy_(self._host)
        group.all_reduce(self._flat)
        sums = self._tail.tolist()  # Waits for the device.
        self._present = sums[: len(self.places)]
        return sums[len(self.places) :]

    def results(self, divisor: float) -> dict[str, Tensor]:
        """Give the sums that any process added to. They last until the next `all_reduce`."""
        if divisor != 1:
            self._body.div_(divisor)
        return {
            name: place if place.dtype is self._types[name] else place.to(self._types[name])
            for (name, place), present in zip(self.places.items(), self._present, strict=True)
            if present
        }
