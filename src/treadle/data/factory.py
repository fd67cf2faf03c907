"""The forms of data that treadle takes, and the choice of a `Source` for each.

**In-memory data** is tensors, NumPy arrays, pandas or polars DataFrames and Series, Arrow tables,
SciPy sparse matrices and lists of numbers, alone or in tuples and dicts; and a `TensorDataset` or a
`Subset` of one. Batches have the data's structure and never share its memory, so a model may work
in place. A plain `DataLoader` over such a Dataset, with a torch sampler and no workers or
`collate_fn`, gives its own batches through one index operation each.

**Samples** come from any object with `__len__` and `__getitem__`, or an `IterableDataset`.
**Batches** come from a `DataLoader`, a list of tuples or dicts, or another iterable. A stream has
no known length, even with `__len__`. An epoch with no batches, such as a generator's second, is an
error. So are two ambiguous forms: write `(x, y)` for `[x, y]`, and `td.Batches(samples)` for a list
of samples.

`drop_last` is an error for batched data, or for fewer samples than one batch. An evaluation loader
that has it brings a warning. `set_epoch(epoch)` is called before each epoch on a loader, sampler or
Dataset, and restarts persistent workers if the Dataset has it. Evaluation calls `set_epoch(0)`,
except on what the running fit trains on. Lengths are read again for each epoch.

**Tables** must have the columns, in order, of the training table at the same position or key. That
also holds in batches, for named Series that swap places, and for one row given as a Series. A later
fit may move on to other columns. Two pandas indexes are refused if they hold the same labels in
different orders, or share only some and neither is 0, 1, 2, ... Use
`x.align(y, join="inner", axis=0)` to pair by label, or `y.to_numpy()` by position.

**Dtypes** are converted as follows, and anything else in a loader's batch is passed through.

- Floats take the model's dtype. A float64 target stays float64 under your own loss, if the loss and
  its gradient work with that on the first batch.
- Integers and booleans stay, but `uint16` becomes `int32`, and `uint32` and `uint64` become
  `int64`.
- A DataFrame is floating if any column is, else integer, or boolean if all are. Nullable, Arrow,
  sparse, categorical and object columns of numbers give their values. Missing or masked values are
  NaN among floats, and an error otherwise.
- An integer that float32 would change (above 2**24) is refused in a table with floating columns.
  Pass ids as a separate input; for amounts use `td.Standardize` or `.astype(float)`.
- float64 values that would move by over a thousandth of their column's range are refused in the
  data of your own task, of your own loss behind a batch transform, or in a target that your loss
  cannot take in float64. This is checked on the first batch, or on evenly spaced rows. Subtract the
  offset, set `takes_float64`, or call `.float()` in the loss.

**Custom batches** may hold a list with an item for each sample, which the model gets as one
argument; a tuple from `zip(*samples)` becomes such a list. `None` is skipped, and so is
`(None, None)` or `{}` from a collate function. A batch's size is the number of samples other than
`None` that went into the collate function, unless all its parts agree on another length. In a
ready-made batch, as from a list, a generator or a loader with its own `__iter__`, all parts must
agree, or an error asks for `weight=` where the number matters.

**Several loaders** may also be Datasets, `td.Batches`, lists of batches, or arrays beside one of
these. `batch_size`, `shuffle` and `drop_last` apply to each that treadle batches.

- A shorter member starts again, reshuffled, when it ends and at each epoch, and its `set_epoch`
  gets the number of its pass. A generator continues across epochs and sets no length; if it runs
  out, the epoch ends. With an endless member, pass `steps`.
- Under accumulation, micro-batches must keep the members' proportions. For an incomplete batch that
  does not, set `drop_last=True` or return a `weight`.
- Every rank loads the whole batch and takes a shard in the same proportions, so make each batch
  size a multiple of the world size, or some ranks idle. `td.Sharded` goes around the whole dict.
- Evaluation needs equal numbers of batches. `predict` and `per_sample=True` take only one member.

**Hugging Face datasets** lose a column only where it is known that nothing reads it. A loss, a
model's own loss, `td.CausalLM` and transformers' collators get the labels and the columns named in
`forward`, inside any peft, `torch.compile` or `DataParallel` wrapper. Your own `forward` with
`**kwargs`, task or batch transform gets all. So does your collate function or `with_transform`,
whose result is then filtered. `label_ids` becomes `labels` too, and your own `DataLoader`'s batches
are left alone. Columns of numbers are stacked straight from the Arrow table, and are copied into
memory if they take up to 256 MB and there are no workers.

**On a resume**, a loader's or sampler's `generator` is restored; evaluation leaves it as it found
it. So are the numbers, lists and 1-D arrays that a custom sampler changes, and private RNGs that
the training data holds in attributes or lists when the fit starts. A map-style Dataset with such an
RNG replays if it has `workers` or a `batch_sampler`. So does a stateful map-style loader whose
sampler has no state. A generator skips as many batches as were used. After a replay, a last batch
that differs from the saved run's brings a warning.

A resume compares the data's kind, rows, batch size, shuffling, `drop_last`, grouping lengths and
contents:

- For in-memory data: shapes, dtypes, column names and a checksum, which above 8 million values
  reads evenly spaced rows.
- For another map-style Dataset: a checksum of 8 samples, read twice under a fixed seed. A Hugging
  Face dataset that treadle batches adds up to 8,192 evenly spaced rows.
- No contents for a stream, or for a Dataset with `set_epoch`, its own RNG, or samples that differ
  between the two reads.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from treadle.data.arrays import imported_types, is_array, is_numbers, tensors_of
from treadle.data.columns import Columns, check_columns, check_lone_rows
from treadle.data.counting import ARRAYS
from treadle.data.datasets import (
    DEFAULT_BATCH_SIZE,
    Batches,
    DatasetSource,
    IterableDatasetSource,
    check_not_splits,
    is_map_style,
)
from treadle.data.huggingface import HuggingFaceSource, HuggingFaceStreamSource, is_huggingface
from treadle.data.loaders import open_loader
from treadle.data.memory import MemorySource, TensorDatasetSource
from treadle.data.sharded import unmarked
from treadle.data.source import Settings, Source
from treadle.data.streams import IteratorSource, is_one_shot
from treadle.data.windows import Windows
from treadle.data.zipped import ZippedSource, loaders_in
from treadle.errors import DataError, SettingError
from treadle.nested import leaves
from treadle.randomness import derive_seed


def open_source(
    data: Any,
    *,
    name: str,
    batch_size: int | Literal["auto"] | None = "auto",
    shuffle: bool = False,
    training: bool = False,
    seed: int = 0,
    columns: Columns = MappingProxyType({}),
    **options: Any,
) -> Source:
    """Validate `data` and return the source of its batches.

    `batch_size="auto"` is 64, or the data's own batching. `columns` are those that the model was
    trained on, which in-memory tables must match. `Settings` describes the other arguments and the
    `options`, of which `device` and `dtype` are required.

    >>> import torch
    >>> data = np.zeros((5, 3)), [0, 1, 0, 1, 1]
    >>> cpu = torch.device("cpu")
    >>> source = open_source(data, name="train", batch_size=3, device=cpu, dtype=torch.float32)
    >>> [target for _, target in source.epoch(0)]
    [tensor([0, 1, 0]), tensor([1, 1])]
    """
    data = unmarked(data)
    check_not_splits(data, name)
    settings = Settings(name, _check_size(batch_size), shuffle, training, seed, **options)
    if type(settings.drop_last) is not bool:
        raise SettingError(f"drop_last={settings.drop_last!r} must be True or False.")
    source = _open(data, settings, sized=batch_size != "auto")
    if type(source) is MemorySource:
        check_columns(name, columns, source.columns, retraining=training)
        if columns and not training:
            check_lone_rows(name, columns, data)
    source.free_size = batch_size == "auto"
    return source


def _open(data: Any, settings: Settings, sized: bool) -> Source:
    """Return the source for `data`. `sized` says that the user has given a batch size."""
    zipped = bool(loaders_in(data))
    if isinstance(data, Windows) or (is_in_memory(data) and not zipped):
        return MemorySource(data, settings)
    _check_form(data, settings.name)
    if is_batched(data) and (sized or settings.drop_last):
        option = "batch_size" if sized else "drop_last"
        raise SettingError(
            f"{option}={getattr(settings, option)!r} was given, but `{settings.name}` is already "
            f"batched (it is a {type(data).__name__}). Leave {option} out, or pass arrays or a "
            "Dataset."
        )
    return _open_zipped(data, settings) if zipped else _open_iterable(data, settings)


def _open_zipped(data: Any, settings: Settings) -> Source:
    if settings.consumer is not None and settings.consumer.needs_one_loader():
        raise DataError(
            f"`{settings.name}` holds several loaders or Datasets, but the loss takes the inputs "
            "and the target of one. To use a batch of each in a step, pass task=, a function of "
            "(model, batches). To pair Datasets row by row, use torch.utils.data.StackDataset. To "
            "score each by itself, call evaluate on each, or give fit a list or dict as `valid`."
        )
    sources = []
    for key, member in loaders_in(data).items():
        name, seed = f"{settings.name}[{key!r}]", derive_seed(settings.seed, "loader", str(key))
        check_not_splits(member, name)
        if unmarked(member) is not member:
            raise DataError(f"`{name}` is wrapped in td.Sharded. Wrap all of `{settings.name}`.")
        # Each has its own columns, and none goes straight to the model.
        own = replace(settings, name=name, seed=seed, on_columns=None, exact=None, consumer=None)
        if is_batched(member):  # The batch size and `drop_last` are for the others.
            own = replace(own, drop_last=False)
        sources.append(_open(member, own, sized=False))
    return ZippedSource(data, sources, settings)


def _open_iterable(data: Any, settings: Settings) -> Source:
    if is_batched(data) and not isinstance(data, Batches):
        return IteratorSource(data, settings) if is_one_shot(data) else open_loader(data, settings)
    batches = data if isinstance(data, Batches) else Batches(data)
    streams = isinstance(batches.dataset, IterableDataset)
    if is_huggingface(batches.dataset):
        return (HuggingFaceStreamSource if streams else HuggingFaceSource)(batches, settings)
    if streams:
        return IterableDatasetSource(batches, settings)
    plain = batches.collate is None and batches.batch_sampler is None and not batches.workers
    if plain and not batches.is_grouped and tensors_of(batches.dataset):
        return TensorDatasetSource(batches.dataset, settings)
    return DatasetSource(batches, settings)


def is_in_memory(data: Any) -> bool:
    """Return whether `data` is an array, or a tuple or dict, which must hold arrays."""
    return (
        isinstance(data, (tuple, Mapping))
        or is_array(data)
        or (isinstance(data, list) and is_numbers(data) and not leaves(data[0], ARRAYS))
    )


def is_batched(data: Any) -> bool:
    """Return whether `data` makes its own batches, and so takes no batch size.

    >>> columns = np.zeros((4, 2)), np.zeros(4)
    >>> is_batched(columns), is_batched([columns])
    (False, True)
    """
    data = unmarked(data)
    if members := loaders_in(data):
        return all(map(is_batched, members.values()))
    if isinstance(data, Batches):
        return data.batch_sampler is not None
    if is_in_memory(data) or isinstance(data, IterableDataset):
        return False
    return isinstance(data, list) or not is_map_style(data)


def _check_size(batch_size: Any) -> int | None:
    if batch_size is None:
        return None
    if isinstance(batch_size, str) and batch_size == "auto":
        return DEFAULT_BATCH_SIZE
    if type(batch_size) is not bool and isinstance(batch_size, Integral) and int(batch_size) > 0:
        return int(batch_size)
    raise SettingError(
        f'batch_size={batch_size!r} must be a whole number above 0, "auto", or None for the '
        "whole set."
    )


def _check_form(data: Any, name: str) -> None:
    if isinstance(data, list):
        _check_list(data, name)
    elif isinstance(data, (str, bytes, os.PathLike)):
        raise DataError(f"`{name}` is the text or path {data!r:.60}. Load the data, and pass that.")
    elif isinstance(data, imported_types("torch_geometric.data", "Data", "HeteroData")):
        raise DataError(f"`{name}` is one graph. To use it as one batch, pass [{name}].")
    elif isinstance(data, Dataset) and not (is_map_style(data) or isinstance(data, Iterable)):
        raise DataError(f"`{name}` is a {type(data).__name__} with no __len__. Give it one.")
    elif not (isinstance(data, (Batches, Iterable)) or is_map_style(data)):
        raise DataError(
            f"`{name}` is {data!r:.60} ({type(data).__name__}), which is not data. Pass (inputs, "
            "target) as arrays or DataFrames, a Dataset, a DataLoader or an iterable of batches."
        )


def _check_list(data: list[Any], name: str) -> None:
    if not data:
        raise DataError(f"`{name}` is an empty list. Pass at least one batch.")
    if isinstance(data[0], DataLoader):
        raise DataError(
            f"`{name}` is a list of loaders, but a list is read as batches. Pass one loader at a "
            f"time, or tuple({name}) to give a task a batch of each."
        )
    if is_array(data[0]):
        raise DataError(
            f"`{name}` is a list of {len(data)} bare arrays, which is ambiguous. For inputs and a "
            "target, pass a tuple (x, y); for batches, a list of tuples [(x1,), (x2,)]; for "
            "samples, stack them into one array."
        )
    if _looks_like_sample(data[0]):
        raise DataError(
            f"`{name}` is a list, which is read as batches, but its items look like single "
            f"samples. Pass td.Batches({name}) to have them batched. If they are batches, pass "
            f"DataLoader({name}, batch_size=None)."
        )


def _looks_like_sample(item: Any) -> bool:
    values = leaves(item, (*ARRAYS, int, float, np.generic))
    shapes = [value.shape for value in values if getattr(value, "ndim", 0)]
    flat = all(len(shape) == 1 for shape in shapes)
    if len(shapes) < len(values):  # A scalar suggests one label, unless it is in a list of them.
        fields = list(item.values()) if isinstance(item, Mapping) else item
        listed = isinstance(fields, (tuple, list)) and any(
            isinstance(part, list) and is_numbers(part) for part in fields
        )
        return not shapes or (not listed and (flat or len(shapes) == 1))
    return isinstance(item, str) or (flat and len(shapes) == 2 and shapes[0] != shapes[1])
