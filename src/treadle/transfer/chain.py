"""Stand stored features in for a series of frozen modules.

Features travel as a `Tag` on the input tensors of their batch. So the batch is what it always was,
and a call with any other tensor simply runs the real modules.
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
    """The place of a tensor among those of a batch."""

    place: int


class Tag(NamedTuple):
    """The features of a batch, on one of its tensors. `owner` is the module that they start at.

    `original` is a copy of the tensor as it was when they were computed.
    """

    owner: nn.Module
    place: int
    features: Any
    original: Tensor


class Dropped:
    """Takes the place of an output that was not kept. Any use of it as a tensor raises."""


@dataclass
class Chain:
    """Modules of which the first takes tensors of the batch, and each feeds the next.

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
        """Return the chain of the first so many modules."""
        return Chain(self.names[:length], self.modules[:length], self.args, self.kwargs)

    def compute(self, batch: Any) -> Any:
        """Run the real modules on a batch that has no tags."""
        tensors = leaves(batch)
        args, kwargs = map_leaves(lambda slot: tensors[slot.place], (self.args, self.kwargs), Slot)
        value = self.modules[0](*args, **kwargs)
        for module in self.modules[1:]:
            value = module(value)
        return value

    def tag(self, batch: Any, features: Any) -> None:
        """Attach the features of a batch to it."""
        tensors = leaves(batch)
        for slot in leaves((self.args, self.kwargs), Slot):
            tensor = tensors[slot.place]
            setattr(tensor, TAG, Tag(self.modules[0], slot.place, features, tensor.clone()))

    def swapped_data(self) -> AbstractContextManager[None]:
        """Have the modules answer tagged batches with their features, inside the block."""
        return replaced({module: _StandIn(self, module).forward for module in self.modules})


class _Passing:
    """Features on their way along the chain, in place of a result that was never computed."""

    def __init__(self, features: Any, position: int) -> None:
        self.features = features
        self.position = position


class _StandIn:
    def __init__(self, chain: Chain, module: nn.Module) -> None:
        self._chain = chain
        self._module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        chain, module = self._chain, self._module
        if len(args) == 1 and not kwargs and isinstance(args[0], _Passing):
            return self._advance(args[0].features, args[0].position)
        tags: list[Tag] = []
        if self._is_same((args, kwargs), (chain.args, chain.kwargs), tags):
            return self._advance(tags[0].features, 0)
        return type(module).forward(module, *args, **kwargs)

    def _is_same(self, found: Any, wanted: Any, tags: list[Tag]) -> bool:
        """Return whether this is the call that the features are of, and gather the tags in it."""
        if isinstance(wanted, Slot):
            if not isinstance(found, Tensor) or found.requires_grad or not hasattr(found, TAG):
                return False
            tag = getattr(found, TAG)
            tags.append(tag)
            if not is_tracing() and not found.equal(tag.original):  # It was changed in place.
                return False
            return tag.owner is self._module and tag.place == wanted.place
        if type(found) is not type(wanted):
            return False
        if isinstance(wanted, Mapping):
            if list(found) != list(wanted):
                return False
            found, wanted = list(found.values()), list(wanted.values())
        if isinstance(wanted, (tuple, list)):
            pairs = zip(found, wanted, strict=False)
            return len(found) == len(wanted) and all(self._is_same(a, b, tags) for a, b in pairs)
        return found == wanted

    def _advance(self, features: Any, position: int) -> Any:
        modules = self._chain.modules
        if modules[position] is not self._module:
            raise ModelError(
                f"The model no longer calls {self._chain} in the order that it did at first. "
                "Pass reuse_features=False."
            )
        if position + 1 < len(modules):
            return _Passing(features, position + 1)
        # The head may work in place, and an optimizer such as LBFGS comes back for the same batch.
        if isinstance(features, Tensor) or not is_tracing():
            return map_leaves(torch.clone, features)
        return features


def is_plain(value: Any) -> bool:
    """Return whether a value is only tensors, numbers and text, in tuples, lists and mappings."""
    if isinstance(value, Mapping):
        return all(map(is_plain, value.values()))
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return value is None or isinstance(value, Tensor | int | float | str)
