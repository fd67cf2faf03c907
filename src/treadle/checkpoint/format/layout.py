"""Decide which file of a checkpoint each tensor goes in, so that none is stored twice."""

import hashlib
import zlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.checkpoint.format.codec import Place, encode
from treadle.checkpoint.format.tensor_files import as_buffer, fits_safetensors, raw_bytes
from treadle.copies import identity
from treadle.distributed.dtensor import is_sharded, local
from treadle.errors import RunError
from treadle.process_group import Group

WEIGHTS = "model.safetensors"
STATE_TENSORS = "state.safetensors"
SHARDS = "shards"
FROZEN = "frozen"
# Fewer frozen weights than this are not worth files of their own.
LEAST_FROZEN_BYTES = 2**16


class Layout(NamedTuple):
    """The contents of a checkpoint's files.

    Attributes:
        document: That of `state.json`, in which each tensor is a reference `[home, key]`.
        tensors: By home (a file, `SHARDS` or `FROZEN`), the tensors that go there, by key.
    """

    document: dict[str, Any]
    tensors: dict[str, dict[str, Tensor]]


def writers(weights: Mapping[str, Any], group: Group) -> Group:
    """Return the ranks that write a checkpoint: all if it is sharded, and else rank 0 alone."""
    return group if any(map(is_sharded, weights.values())) else Group()


def lay_out(
    weights: Mapping[str, Any],
    state: Any,
    group: Group,
    frozen: Collection[str] = (),
    *,
    plain_weights: bool = False,
) -> Layout:
    """Return the layout that rank 0 chooses, with this rank's tensors. All writers call it.

    Args:
        frozen: The keys of the weights to store outside the checkpoint.
        plain_weights: Whether `WEIGHTS` is to hold every weight, whole and under each of its keys.
    """
    found = {key: value for key, value in weights.items() if fits_safetensors(value)}
    base = {key: found[key] for key in frozen if key in found}
    if sum(tensor.numel() * tensor.element_size() for tensor in base.values()) < LEAST_FROZEN_BYTES:
        base = {}
    copies = _copies_of(base, state, group) if base else {}
    keys: dict[str, list[str]] = {WEIGHTS: [], STATE_TENSORS: [], SHARDS: [], FROZEN: []}
    references: dict[object, list[Any]] = {}

    def refer(key: str, tensor: Tensor, home: str) -> list[Any]:
        view: object = key  # An empty tensor has no address to know it by.
        if tensor.numel():
            view = identity(local(tensor.detach()) if is_sharded(tensor) else tensor), tensor.shape
        if view not in references:
            keys[home].append(key)
            form = [str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]
            references[view] = [home, key, *form] if home == SHARDS else [home, key]
        return references[view]

    def store(tensor: Tensor, place: Place) -> list[Any]:
        key = _key(place)
        while key in found:
            key += "'"
        found[key] = tensor
        home = SHARDS if is_sharded(tensor) else STATE_TENSORS
        return refer(key, copies.get(id(tensor), tensor), home)

    for key, tensor in found.items():
        in_shards = is_sharded(tensor) and not plain_weights
        refer(key, tensor, FROZEN if key in base else SHARDS if in_shards else WEIGHTS)
    if plain_weights:
        keys[WEIGHTS] = list(found)
    others = {key: weights[key] for key in weights.keys() - keys[WEIGHTS]}
    document = {
        "state": encode(state, store),
        "other_weights": encode(dict(sorted(others.items())), store, ("model",)),
    }
    # Only rank 0 is sure to hold a part of every tensor, and so to see which are the same.
    chosen = group.broadcast(lambda: keys)
    shared = chosen[SHARDS] + chosen[FROZEN] + chosen[WEIGHTS]
    if lacking := [key for key in shared if key not in found]:
        raise RunError(
            f"The sharded tensor at {lacking[0]} cannot be saved, since only rank 0 has it. A "
            "callback that keeps weights must run on every rank: unset its main_process_only."
        )
    return Layout(
        document, {home: {k: found[k] for k in chosen[home] if k in found} for home in chosen}
    )


def digest(tensors: Mapping[str, Tensor], group: Group) -> str:
    """Return a name for these tensors' keys, shapes and values, from a checksum of each."""
    own = [
        (key, str(t.dtype), list(t.shape), zlib.crc32(as_buffer(local(t))))
        for key, t in tensors.items()
    ]
    return hashlib.sha256(repr(group.all_gather(own)).encode()).hexdigest()[:16]


def _copies_of(weights: Mapping[str, Tensor], state: Any, group: Group) -> dict[int, Tensor]:
    """Map the `id` of each copy of a weight in `state`, such as a best model's, to that weight."""
    equal: dict[str, tuple[int, Tensor]] = {}

    def compare(tensor: Tensor, place: Place) -> None:
        weight = weights.get(str(place[-1])) if place else None
        if weight is not None and (weight.dtype, weight.shape) == (tensor.dtype, tensor.shape):
            pair = local(weight.detach()), local(tensor.detach())
            if identity(pair[0]) == identity(pair[1]) or torch.equal(*map(raw_bytes, pair)):
                equal[_key(place)] = id(tensor), weight

    encode(state, compare)
    return dict(equal[key] for key in set(equal).intersection(*group.all_gather(set(equal))))


def _key(place: Place) -> str:
    return "/".join(map(str, place)) or "state"
