"""Match stored weights with a model's keys, and load them."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.checkpoint.files import as_path
from treadle.checkpoint.format.checkpoint import Checkpoint
from treadle.checkpoint.hugging_face import translated
from treadle.checkpoint.storage.transfers import downloaded
from treadle.checkpoint.weight_files import Source as Source
from treadle.checkpoint.weight_files import is_foreign, open_checkpoint
from treadle.checkpoint.weight_files import read_weights as read_weights
from treadle.copies import deep_copy
from treadle.distributed import meta_init
from treadle.distributed.dtensor import first_shard, sharded_like, whole
from treadle.errors import RunError, SettingError
from treadle.internals.switching import load_state, replacing_weights
from treadle.model.provenance import note_loaded

WRAPPERS = ("module", "_orig_mod")  # Of DataParallel and DDP, and of torch.compile.
# Profilers add the first two. Files from early torch lack the third, and torch loads them strictly.
COUNTERS = ("total_ops", "total_params", "num_batches_tracked")


@dataclass(frozen=True)
class LoadReport:
    """What `load_weights` did, key by key.

    Attributes:
        loaded: The model's keys that now hold the source's values.
        missing: The model's keys that the source lacks.
        unexpected: The source's keys that the model lacks.
        mismatched: Keys that were left out for their shape: (the source's, the model's).
    """

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    mismatched: dict[str, tuple[tuple[int, ...] | None, tuple[int, ...]]]

    def _problems(self) -> dict[str, list[str]]:
        shapes = [
            f"{key} is {found} but the model's is {wanted}"
            for key, (found, wanted) in self.mismatched.items()
        ]
        return {"missing": self.missing, "unexpected": self.unexpected, "mismatched": shapes}

    def __str__(self) -> str:
        problems = [
            f"{len(keys)} {label} ({', '.join(keys[:5])}{', ...' if keys[5:] else ''})"
            for label, keys in self._problems().items()
            if keys
        ]
        return "; ".join([f"{len(self.loaded)} loaded", *problems])


def load_weights(model: nn.Module, source: Source, *, strict: bool = True) -> LoadReport:
    """Copy weights into `model`, which is left untouched unless they pass every check.

    Prefixes from `DataParallel`, DDP and `torch.compile` are ignored on both sides, as are
    profilers' counters. Tied weights stay tied, and one of their names is enough. A file's weights
    are loaded in train mode, since some layers merge weights in eval mode.

    Under FSDP each rank reads only its shards. A model on the meta device is checked now, and takes
    the values when a `Trainer` gives it memory, so that no rank ever holds all of them.

    Args:
        model: The model to change in place.
        source: A `.safetensors` file; a `.pt`, `.pth`, `.ckpt` or `.bin` file, which is read
            without running code from it; a Hugging Face folder, sharded or of a peft adapter; a
            checkpoint; a run folder, for its newest checkpoint; or a mapping.
        strict: Whether a missing, unexpected or mismatched key is an error. Matching nothing is
            an error either way.

    Returns:
        A report of the keys that were `loaded`, `missing`, `unexpected` or `mismatched`.

    A torch file may have the weights at the top or under `model` or `state_dict`, and is checked
    against its own checksums. Under FSDP every rank reads such a file whole. What a meta model's
    source lacks is initialized, and a model that is already sharded can be loaded too.

    Where a Hugging Face folder's keys differ from the model's, transformers renames and fuses them
    as `from_pretrained` does; each rank then holds fused weights, such as experts, whole. An
    adapter goes into the model's active adapter, and another `lora_alpha` or other scaling is an
    error. For a learnt prompt, use peft's own loading.

    >>> saved = {"module.weight": torch.ones(1, 2), "module.total_ops": torch.zeros(1)}
    >>> print(load_weights(nn.Linear(2, 1), saved, strict=False))
    1 loaded; 1 missing (bias)
    """
    check_model(model)
    source = downloaded(source)
    if isinstance(source, str | os.PathLike) and not is_foreign(as_path(source)):
        source = open_checkpoint(source)  # A run may have a newer one by the time it is read.
    own = model.state_dict(keep_vars=True)
    hollow = all(_is_meta(parameter) for parameter in model.parameters())
    weights, origin = read_weights(
        source, next(model.parameters(), None) if hollow else first_shard(model)
    )
    weights, needed = translated(model, weights)
    values, report = _match(model, weights, needed, strict, origin)
    if not isinstance(source, Checkpoint):
        _check_real(values, origin)
    if later := [key for key in values if _is_meta(own[key])]:
        keys = {id(value): key for key, value in weights.items()}
        meta_init.defer(
            model, {key: keys[id(values[key])] for key in later}, _reader(source, weights)
        )
    now = {key: value for key, value in values.items() if key not in later}
    with nullcontext() if isinstance(source, Mapping) else replacing_weights(model):
        load_state(model, now, strict=False)
    note_loaded(model, values)
    return report


def check_model(model: object) -> None:
    """Refuse a trainer, or a path, in the place of a function's first argument."""
    if not isinstance(model, nn.Module):
        raise SettingError(
            f"The first argument must be an nn.Module, such as trainer.model, but is {model!r:.80}."
        )


def plain_key(key: str) -> str:
    """Return a key or a module's name as it would be without `torch.compile`'s wrappers."""
    return f".{key}.".replace("._orig_mod.", ".")[1:-1]


def match_weights(
    model: nn.Module, source: Source, *, strict: bool = True, origin: str | None = None
) -> tuple[dict[str, Any], LoadReport]:
    """Return what `load_weights` would load, under the model's keys. `origin` names the source."""
    weights, read_from = read_weights(source, first_shard(model))
    origin = origin or read_from
    values, report = _match(model, *translated(model, weights), strict, origin)
    _check_real(values, origin)
    own = model.state_dict(keep_vars=True)
    if hollow := [key for key in values if _is_meta(own[key])]:
        raise RunError(
            f"The model's {hollow[0]} is on the meta device, so no values can be copied. Use "
            "td.load_weights, or give the model to a td.Trainer first."
        )
    return values, report


def _reader(source: Source, weights: dict[str, Any]) -> meta_init.Read:
    """Return what gives the weights to a model that is now on the meta device."""
    if isinstance(source, Checkpoint):  # Its shards have not been read.
        return lambda like: source.weights(like)  # Unlike a method, `deepcopy` shares it.
    return lambda like: weights


def _check_real(values: dict[str, Any], origin: str) -> None:
    if hollow := [key for key, value in values.items() if _is_meta(value)]:
        raise RunError(f"{hollow[0]} is on the meta device in {origin}, and so has no values.")


def _is_meta(value: Any) -> bool:
    return _shape(value) is not None and value.is_meta


def _match(
    model: nn.Module, weights: dict[str, Any], needed: Collection[str], strict: bool, origin: str
) -> tuple[dict[str, Any], LoadReport]:
    own = model.state_dict(keep_vars=True)
    matched, unexpected = _match_keys(weights, own)
    mismatched = {
        key: (_shape(value), wanted)
        for key, value in matched.items()
        if (wanted := _shape(own[key])) is not None and _shape(value) != wanted
    }
    for key in _resized(model, matched, mismatched) if mismatched else ():
        del mismatched[key]
    values = {key: value for key, value in matched.items() if key not in mismatched}
    _fill_tied(values, own, origin)
    mismatched = {key: shapes for key, shapes in mismatched.items() if key not in values}
    missing = [key for key in own if key not in values and key not in mismatched]
    report = LoadReport(
        loaded=[key for key in own if key in values],
        missing=[key for key in missing if key in needed and not is_counter(key)],
        unexpected=[key for key in unexpected if not is_counter(key)],
        mismatched=mismatched,
    )
    if not values:
        raise RunError(f"Nothing in {origin} matches the model: {report}.")
    if strict and (report.missing or report.unexpected or report.mismatched):
        raise RunError(
            f"The weights in {origin} do not fit the model, which is unchanged: "
            f"{str(report).replace('loaded', 'match', 1)}. Pass strict=False to load what matches."
        )
    return {key: sharded_like(value, own[key]) for key, value in values.items()}, report


def _resized(model: nn.Module, values: dict[str, Any], keys: Collection[str]) -> list[str]:
    """List the `keys` whose tensors take their value's shape on loading, as an observer's do.

    It is tried on a copy of the model, in which all other tensors take no memory.
    """
    own = model.state_dict(keep_vars=True)
    shaped = {key for key in own if key not in keys and _shape(own[key]) is not None}
    try:
        hollow = {id(own[key]): own[key].detach().to("meta") for key in shaped}
        hollow |= {
            id(p): nn.Parameter(hollow[id(p)], False) for p in model.parameters() if id(p) in hollow
        }
        twin = deep_copy(model, hollow)
        with suppress(RuntimeError):  # It is raised last, for the keys that do not fit.
            load_state(
                twin, {k: v.to("meta") if k in shaped else v for k, v in values.items()}, False
            )
        loaded = twin.state_dict()
        return [key for key in keys if _shape(loaded[key]) == _shape(values[key])]
    except Exception:  # A copy or a loading hook can fail in any way; the keys then do not fit.
        return []


def _match_keys(
    weights: Mapping[str, Any], own: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Return the source's values under the model's keys, and the keys that found no place.

    Keys are compared without their wrappers. A real submodule called `module` drops out of both
    sides alike. Where that makes keys equal, they pair off by how many such parts they have.
    """
    theirs, ours = _by_plain_key(weights), _by_plain_key(own)
    pairs: dict[str, str] = {}
    for plain, keys in theirs.items():
        places = ours.get(plain, [])
        if len(keys) == len(places):
            pairs.update(zip(keys, places, strict=True))
        else:
            pairs.update((key, key) for key in keys if key in own)
    unexpected = [key for key in weights if key not in pairs]
    return {place: weights[key] for key, place in pairs.items()}, unexpected


def _by_plain_key(state: Mapping[str, Any]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for key in state:
        *parents, leaf = key.split(".")
        groups[".".join([*(part for part in parents if part not in WRAPPERS), leaf])].append(key)
    return {
        plain: sorted(keys, key=lambda key: (key.count("module."), key.replace("_orig_mod.", "")))
        for plain, keys in groups.items()
    }


def _fill_tied(values: dict[str, Any], own: Mapping[str, Any], origin: str) -> None:
    """Return every name of a tied weight the value that the source has for any of them."""
    ties = defaultdict(list)
    for key, tensor in own.items():
        if _shape(tensor) is not None:
            ties[id(tensor)].append(key)
    for keys in ties.values():
        given = [key for key in keys if key in values]
        for key in given[1:]:
            if values[key] is values[given[0]] or values[key].is_meta:
                continue
            first, other = whole(values[given[0]]), whole(values[key])
            if not torch.allclose(first, other.to(first), rtol=0, atol=0, equal_nan=True):
                raise RunError(
                    f"{given[0]} and {key} are tied in the model but differ in {origin}. "
                    "Untie them, or leave one out of the source."
                )
        if given:
            values.update(dict.fromkeys(keys, values[given[0]]))


def _shape(value: Any) -> tuple[int, ...] | None:
    """Return `None` for what has no shape: extra state, or a lazy parameter that takes any."""
    shaped = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return tuple(value.shape) if shaped else None


def is_counter(key: str) -> bool:
    """Return whether a key is that of a count, which says nothing of what a model has learnt."""
    return key.rpartition(".")[2] in COUNTERS
