"""`transfer_weights`: load the matching part of another model's weights, by name and shape."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from treadle.checkpoint.storage.reader import StoredRun
from treadle.checkpoint.storage.run import Run
from treadle.checkpoint.weights import (
    WRAPPERS,
    LoadReport,
    Source,
    check_model,
    is_counter,
    match_weights,
    read_weights,
)
from treadle.errors import RunError
from treadle.model.provenance import note_loaded
from treadle.optim.groups import matches
from treadle.transfer.names import Patterns, resolve


@dataclass(frozen=True)
class TransferReport(LoadReport):
    """What `td.transfer_weights` did, key by key. It prints as one line.

    Attributes:
        loaded: The model's keys that now hold the source's values.
        missing: The model's keys that the source lacks.
        unexpected: The source's keys that the model lacks.
        mismatched: The keys skipped for their shapes, with (the source's, the model's).
        excluded: The keys skipped because `exclude` matched them.

    >>> report = transfer_weights(nn.Linear(4, 2), nn.Linear(3, 2))
    >>> report.loaded, report.mismatched
    (['bias'], {'weight': ((2, 3), (2, 4))})
    """

    excluded: list[str]

    def _problems(self) -> dict[str, list[str]]:
        return {"excluded": self.excluded} | super()._problems()


def transfer_weights(
    model: nn.Module,
    source: nn.Module | Run | StoredRun | Source,
    *,
    exclude: Patterns = (),
    rename: Mapping[str, str] | None = None,
) -> TransferReport:
    """Copy into `model` each weight and buffer that `source` has under the same name and shape.

    Args:
        model: The model to change in place. If nothing matches, that is an error.
        source: A model, a run (its newest checkpoint), or whatever `td.load_weights` takes.
        exclude: Names or patterns to leave as they are. `"head"` is the model's head, under any
            of the usual names.
        rename: New names for modules of the source, as in `{"encoder": "backbone"}`. The name
            `""` is the whole model.

    Returns:
        A `td.TransferReport` of the keys that were loaded, and those that were not.

    An excluded weight that is tied to a loaded one is loaded with it.

    >>> old = nn.ModuleDict({"body": nn.Linear(4, 8), "fc": nn.Linear(8, 2)})
    >>> new = nn.ModuleDict({"body": nn.Linear(4, 8), "fc": nn.Linear(8, 2)})
    >>> print(transfer_weights(new, old, exclude="head"))
    2 loaded; 2 excluded (fc.weight, fc.bias)
    """
    check_model(model)
    if isinstance(source, nn.Module):
        weights, origin = source.state_dict(), f"the {type(source).__name__}"
    else:
        weights, origin = read_weights(
            source.path if isinstance(source, Run | StoredRun) else source
        )
    for old, new in (rename or {}).items():
        weights = {_renamed(key, old, new): value for key, value in weights.items()}
    own = list(model.state_dict())
    patterns = resolve(model, exclude, map(_unwrapped, [*own, *weights]))
    patterns += map(_unwrapped, list(patterns))

    def is_excluded(key: str) -> bool:
        return matches(_unwrapped(key), patterns)

    offered = {key: value for key, value in weights.items() if not is_excluded(key)}
    if not offered:
        raise RunError(f"exclude={exclude!r} leaves out everything in {origin}.")
    values, found = match_weights(model, offered, strict=False, origin=origin)
    if all(map(is_counter, values)):
        raise RunError(f"Nothing in {origin} matches the model, apart from counters: {found}.")
    model.load_state_dict(values, strict=False)
    note_loaded(model, values)
    # A head that is tied to a loaded weight has been loaded with it.
    excluded = [key for key in own if is_excluded(key) and key not in values]
    known = set(map(_unwrapped, own))
    excluded += [key for key in weights if key not in offered and _unwrapped(key) not in known]
    missing = [key for key in found.missing if not is_excluded(key)]
    return TransferReport(found.loaded, missing, found.unexpected, found.mismatched, excluded)


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPERS) or key


def _renamed(key: str, old: str, new: str) -> str:
    prefix = f"{old}." if old else ""
    for name in (key, _unwrapped(key)):
        if name.startswith(prefix):
            return f"{new}.{name.removeprefix(prefix)}".removeprefix(".")
    return key
