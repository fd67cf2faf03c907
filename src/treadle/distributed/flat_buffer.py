"""All-reduce several tensors and a few numbers in one collective."""

from collections.abc import Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor

from treadle.internals import copy_each
from treadle.process_group import Group


class FlatBuffer:
    """One buffer with a view for each of `templates`, and room for so many `numbers`.

    >>> buffer = FlatBuffer({"a": torch.ones(2), "b": torch.ones(1)}, 1, torch.device("cpu"))
    >>> buffer.all_reduce(Group(), {"a": torch.tensor([1.0, 2.0])}, 3.0, [7.0])
    [7.0]
    >>> buffer.results(divisor=2.0)
    {'a': tensor([1.5000, 3.0000])}
    """

    def __init__(self, templates: Mapping[str, Tensor], numbers: int, device: torch.device) -> None:
        self._types = {name: each.dtype for name, each in templates.items()}
        dtype = reduce(torch.promote_types, self._types.values(), torch.float32)
        sizes = [each.numel() for each in templates.values()]
        self._flat = torch.zeros(sum(sizes) + len(sizes) + numbers, dtype=dtype, device=device)
        self._body, self._tail = self._flat.split([sum(sizes), len(sizes) + numbers])
        pieces = zip(templates.items(), self._body.split(sizes), strict=True)
        self.views = {name: strided_like(piece, each) for (name, each), piece in pieces}
        self._host = self._tail.cpu()
        self._written = self._host.numpy()  # NumPy takes a list in far faster than torch.
        self._present: list[float] = []

    def all_reduce(
        self, group: Group, tensors: Mapping[str, Tensor], factor: float, numbers: Sequence[float]
    ) -> list[float]:
        """Sum `factor` times the tensors (any may be missing), and return the numbers' sums."""
        if len(tensors) < len(self.views):
            self._body.zero_()
        if tensors:
            copy_each([self.views[name] for name in tensors], list(tensors.values()))
            if factor != 1:
                self._body.mul_(factor)
        self._written[:] = [*(name in tensors for name in self.views), *numbers]
        if self._host is not self._tail:
            self._tail.copy_(self._host)
        group.all_reduce(self._flat)
        sums = self._tail.tolist()  # Waits for the device.
        self._present = sums[: len(self.views)]
        return sums[len(self.views) :]

    def results(self, divisor: float) -> dict[str, Tensor]:
        """Return the sums that any rank added to. They last until the next `all_reduce`."""
        if divisor != 1:
            self._body.div_(divisor)
        return {
            name: view if view.dtype is self._types[name] else view.to(self._types[name])
            for (name, view), present in zip(self.views.items(), self._present, strict=True)
            if present
        }


def strided_like(memory: Tensor, parameter: Tensor) -> Tensor:
    """View `memory` with a parameter's layout, since fused optimizers walk both in memory order."""
    strides = torch.empty_like(parameter, device="meta").stride()
    return memory.as_strided(parameter.shape, strides).detach()
