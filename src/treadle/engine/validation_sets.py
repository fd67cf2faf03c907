"""Read `fit`'s `valid` argument as one validation set, or as several named ones."""

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Number
from typing import Any

from torch.utils.data import DataLoader, Dataset

from treadle.data import Batches, is_batched
from treadle.data.arrays import is_array
from treadle.data.factory import is_in_memory
from treadle.data.sharded import Sharded, unmarked
from treadle.errors import DataError


@dataclass(frozen=True)
class ValidationSet:
    """Validation data with a batch size or metrics of its own, for `fit`'s `valid`.

    Pass it alone, or as a value in a dict of named sets.

    Args:
        data: In any form that `fit` takes.
        batch_size: `"auto"` is the fit's, and `None` the whole set.
        metrics: The metrics to compute on it instead of the trainer's.

    Without this wrapper, `valid` is several sets if it is a list of loaders or Datasets (named `0`,
    `1` and so on), a dict of loaders, Datasets, tuples or dicts that shares no key with `train`, or
    a dict of arrays where `train` is one array. It is one set if it has the keys of `train`, or is
    a dict of arrays where `train` is a loader, a Dataset or a dict that shares a key. Any other
    dict is an error.

    With several sets there is no `valid_loss`, evaluation events come once for each, and a run
    ranks its checkpoints by the first set's loss unless it has a `monitor`.

    >>> import torch, treadle as td
    >>> data = torch.ones(8, 1), torch.ones(8, 1)
    >>> valid = {"near": data, "far": ValidationSet(data, batch_size=512, metrics=["mae"])}
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
    >>> row = trainer.fit(data, valid, batch_size=2, progress=False).rows[-1]
    >>> [name for name in row if name.startswith("valid_")]
    ['valid_near/loss', 'valid_far/loss', 'valid_far/mae']
    """

    data: Any
    _: KW_ONLY
    batch_size: Any = "auto"
    metrics: Any = None

    def size(self, of_fit: Any) -> Any:
        """Return the batch size to open the data with."""
        return (
            of_fit if self.batch_size == "auto" and not is_batched(self.data) else self.batch_size
        )


def validation_sets(valid: Any, train: Any) -> dict[str, ValidationSet]:
    """Return the sets by name. A lone set's name is empty, and those in a list are numbered."""
    if valid is None:
        return {}
    given = unmarked(valid)
    if isinstance(given, list) and given and all(map(_is_loader, given)):
        given = dict(enumerate(given))
    elif not (isinstance(given, Mapping) and _holds_sets(given, unmarked(train))):
        return {"": _as_set(valid)}
    sets = {str(name): _as_set(each) for name, each in given.items()}
    if len(sets) < len(given) or any(not name or "/" in name for name in sets):
        raise DataError(
            f"The validation sets are named {list(given)}. Name each differently, without '/'."
        )
    if isinstance(valid, Sharded):
        return {name: replace(each, data=Sharded(each.data)) for name, each in sets.items()}
    return sets


def evaluation_sets(data: Any, columns: Collection[str]) -> dict[str, ValidationSet]:
    """Return the sets in `evaluate`'s data. Earlier results' `columns` stand in for `train`."""
    given = unmarked(data)
    if isinstance(given, Mapping) and given:
        known = {column.partition("/")[0] for column in columns if "/" in column}
        # A dict of loaders may also be one set, with a batch of each for every step.
        declared = any(isinstance(each, ValidationSet) for each in given.values())
        if declared or all(f"valid_{name}" in known for name in given):
            sets = {name: _as_set(each) for name, each in given.items()}
            return validation_sets(Sharded(sets) if isinstance(data, Sharded) else sets, None)
    elif isinstance(given, list):
        return validation_sets(data, None)
    return {"": _as_set(data)}


def _as_set(data: Any) -> ValidationSet:
    return data if isinstance(data, ValidationSet) else ValidationSet(data)


def _is_loader(data: Any) -> bool:
    return isinstance(unmarked(data), DataLoader | Dataset | Batches | ValidationSet)


def _is_column(value: Any) -> bool:
    if isinstance(value, list):
        return not value or is_in_memory(value) or is_array(value[0]) or isinstance(value[0], str)
    return value is None or is_array(value) or isinstance(value, str | Number)


def _holds_sets(valid: Mapping[Any, Any], train: Any) -> bool:
    """Return whether a dict holds whole sets, and not the fields of one set's batches."""
    if not valid:
        return False
    if all(isinstance(each, ValidationSet) for each in valid.values()) or is_array(train):
        return True
    keys = set(train) if isinstance(train, Mapping) else set()
    if set(valid) == keys:
        return False
    shares_keys, has_columns = bool(keys & set(valid)), any(map(_is_column, valid.values()))
    if not shares_keys and not has_columns:
        return True
    # A loader's batches may be such dicts. Those of other data in memory are known not to be.
    may_be_batch = shares_keys or not is_in_memory(train)
    if has_columns and may_be_batch and not any(map(_is_loader, valid.values())):
        return False
    form = f"has the keys {list(train)}" if keys else "is no dict"
    raise DataError(
        f"`valid` has the keys {list(valid)} and `train` {form}, so it is ambiguous whether it is "
        "one set or several. For one set, pass td.ValidationSet(valid). For several, wrap each: "
        "{name: td.ValidationSet(data), ...}."
    )
