"""Replace the forward passes of a frozen backbone with cached features.

Features travel as a `Tag` attribute on their batch's input tensors. So the batch keeps its
structure, and a call with any other tensor runs the real modules.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.errors import ModelError
from treadle.internals.tracing import is_tracing
from treadle.model.overrides import replaced
from treadle.nested import leaves, map_leaves

TAG = "treadle_features"


class Slot(NamedTuple):
    """The index of a tensor among a batch's tensors."""

    position: int


class Tag(NamedTuple):
    """A batch's features, attached to one of its tensors.

    Attributes:
        owner: The first module of the chain that computed them.
        original: A copy of the tensor, to detect in-place changes.
    """

    owner: nn.Module
    position: int
    features: Any
    original: Tensor


class Dropped:
    """A placeholder for an output that was not cached. Any use of it as a tensor raises."""


@dataclass
class Chain:
    """A backbone: modules of which the first takes the batch's tensors, and each feeds the next.

    Attributes:
        names: The modules' names in the model.
        args: The first module's positional arguments, with a `Slot` for each tensor.
        kwargs: Its keyword arguments, likewise.
    """

    names: list[str]
    modules: list[nn.Module]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __str__(self) -> str:
        first, last = self.names[0], self.names[-1]
        return repr(first) if len(self.names) == 1 else f"{first!r} to {last!r}"

    def prefix(self, length: int) -> "Chain":
        """Return the chain of the first `length` modules."""
        return Chain(self.names[:length], self.modules[:length], self.args, self.kwargs)

    def compute(self, batch: Any) -> Any:
        """Run the real modules on a batch that has no tags."""
        tensors = leaves(batch)
        args, kwargs = map_leaves(lambda at: tensors[at.position], (self.args, self.kwargs), Slot)
        value = self.modules[0](*args, **kwargs)
        for module in self.modules[1:]:
            value = module(value)
        return value

    def tag(self, batch: Any, features: Any) -> None:
        """Attach the features of a batch to it."""
        tensors = leaves(batch)
        for slot in leaves((self.args, self.kwargs), Slot):
            tensor = tensors[slot.position]
            setattr(tensor, TAG, Tag(self.modules[0], slot.position, features, tensor.clone()))

    def overridden(self) -> AbstractContextManager[None]:
        """Return a context in which the modules return a tagged batch's cached features."""
        return replaced({module: _CachedForward(self, module).forward for module in self.modules})


class _InTransit:
    """Cached features, passed along the chain in place of an intermediate result."""

    def __init__(self, features: Any, position: int) -> None:
        self.features = features
        self.position = position


class _CachedForward:
    def __init__(self, chain: Chain, module: nn.Module) -> None:
        self._chain = chain
        self._module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        chain, module = self._chain, self._module
        if len(args) == 1 and not kwargs and isinstance(args[0], _InTransit):
            return self._advance(args[0].features, args[0].position)
        tags: list[Tag] = []
        if self._matches((args, kwargs), (chain.args, chain.kwargs), tags):
            return self._advance(tags[0].features, 0)
        return type(module).forward(module, *args, **kwargs)

    def _matches(self, found: Any, wanted: Any, tags: list[Tag]) -> bool:
        """Return whether the arguments are those that were cached, and collect their tags."""
        if isinstance(wanted, Slot):
            if not isinstance(found, Tensor) or found.requires_grad or not hasattr(found, TAG):
                return False
            tag = getattr(found, TAG)
            tags.append(tag)
            if not is_tracing() and not found.equal(tag.original):  # It was changed in place.
                return False
            return tag.owner is self._module and tag.position == wanted.position
        if type(found) is not type(wanted):
            return False
        if isinstance(wanted, Mapping):
            if list(found) != list(wanted):
                return False
            found, wanted = list(found.values()), list(wanted.values())
        if isinstance(wanted, (tuple, list)):
            pairs = zip(found, wanted, strict=False)
            return len(found) == len(wanted) and all(self._matches(a, b, tags) for a, b in pairs)
        return found == wanted

    def _advance(self, features: Any, position: int) -> Any:
        modules = self._chain.modules
        if modules[position] is not self._module:
            raise ModelError(
                f"The model no longer calls {self._chain} in the order that it did at first. "
                "Pass reuse_features=False."
            )
        if position + 1 < len(modules):
            return _InTransit(features, position + 1)
        # The head may work in place, and an optimizer such as LBFGS re-evaluates the same batch.
        if isinstance(features, Tensor) or not is_tracing():
            return map_leaves(torch.clone, features)
        return features


def is_plain(value: Any) -> bool:
    """Return whether a value holds only tensors, numbers and strings, in plain containers."""
    if isinstance(value, Mapping):
        return all(map(is_plain, value.values()))
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return isinstance(value, Tensor | int | float | str | None)
