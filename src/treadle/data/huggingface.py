"""Batch a Hugging Face dataset as its `Trainer` does: only the model's inputs, and `labels`."""

from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import Subset

from treadle.data import arrow
from treadle.data.arrays import from_numpy, imported_types
from treadle.data.counting import CollatedBatch
from treadle.data.datasets import (
    Batches,
    DatasetSource,
    IterableDatasetSource,
    Read,
    read_batch,
    stack_samples,
)
from treadle.data.fingerprints import TABLE_CHECKSUM, spread
from treadle.data.model_inputs import Keys, is_from_transformers
from treadle.data.source import Settings
from treadle.errors import DataError

HASHED_ROWS = 2**13


def is_huggingface(data: Any) -> bool:
    """Return whether `data` is a `datasets.Dataset` or `IterableDataset`, or a `Subset` of one."""
    if type(data) is Subset:
        return is_huggingface(data.dataset)
    return isinstance(data, imported_types("datasets", "Dataset", "IterableDataset"))


class HuggingFaceSource(DatasetSource):
    """A `datasets.Dataset`. Columns that are left out are not read, and so not decoded."""

    def __init__(self, data: Batches, settings: Settings) -> None:
        super().__init__(data, settings)
        self.stacks |= data.collate is None and arrow.is_arrow_dataset(data.dataset)

    def _reader(self) -> Read:
        dataset, collate = self._data.dataset, _collate_for(self._data, self._settings)
        if not arrow.is_arrow_dataset(dataset):  # A transform may make its samples of any column.
            return partial(read_batch, dataset, collate)
        names = collate.needed(dataset.format["columns"])
        form, schema = dataset.format["type"], dataset.data.schema
        plain = all(arrow.is_plain(schema.field(name).type) for name in names)
        # Images and the like are decoded, and a collate function gets samples in their format.
        if not plain or (collate.function is not None and form is not None):
            return partial(read_batch, dataset.with_format(form, names), collate)
        rows = arrow.ArrowRows(dataset, names, repeated=not self._data.workers)
        return partial(_read_table, rows, collate, arrow.FLOAT_TYPES[form])

    def fingerprint(self) -> dict[str, Any]:
        dataset, described = self._data.dataset, super().fingerprint()
        if type(dataset) is not Subset:  # Its own `_fingerprint` may be random.
            rows = spread(len(dataset), HASHED_ROWS).numpy()
            described[TABLE_CHECKSUM] = arrow.checksum_rows(dataset, rows)
        return described


class HuggingFaceStreamSource(IterableDatasetSource):
    """A `datasets.IterableDataset`, whose columns may be unknown until it is read."""

    def __init__(self, data: Batches, settings: Settings) -> None:
        super().__init__(data, settings)
        self._collate = _collate_for(data, settings)


@dataclass(frozen=True)
class _Collate:
    """Collates dict samples with `function`, or by stacking, into a batch of the wanted `keys`."""

    function: Callable[[list[Any]], Any] | None
    keys: Keys
    name: str

    def needed(self, columns: Collection[str]) -> list[str]:
        """Return the columns to collate. A user's collate function may need any."""
        if self.function is not None and not is_from_transformers(self.function):
            return list(columns)
        # Whole-word masking finds the words by their offsets.
        own = ["offset_mapping"] if getattr(self.function, "whole_word_mask", False) else []
        needed = [key for key in columns if self.keys.keeps(key) or key in own]
        if len(needed) < len(columns) and not any(key in self.keys.inputs for key in needed):
            raise DataError(
                f"`{self.name}` has the columns {list(columns)}, but the model's `forward` takes "
                f"{self.keys.inputs!s:.200}. Tokenize or rename the columns first, or pass "
                "td.Batches(dataset, collate=...) with a function that makes the inputs."
            )
        return needed

    def __call__(self, samples: list[Any]) -> Any:
        if not isinstance(samples[0], Mapping):
            return (self.function or stack_samples)(samples)
        columns = list(samples[0])
        needed = self.needed(columns)
        if self.function is None:
            batch = {key: self.stack(key, [sample[key] for sample in samples]) for key in needed}
        elif needed == columns:
            batch = self.function(samples)
        else:
            batch = self.function([{key: sample[key] for key in needed} for sample in samples])
        return self.finish(batch, columns)

    def stack(self, key: str, values: list[Any]) -> Any:
        """Stack the values of one column."""
        try:
            return stack_samples(values)
        except DataError as error:
            raise DataError(
                f"The column {key!r} of `{self.name}` cannot be stacked: its rows differ in length "
                "or are missing. Pass td.Batches(dataset, collate=...) with a function that pads "
                "them, such as transformers' DataCollatorWithPadding(tokenizer), or remove it."
            ) from error

    def finish(self, batch: Any, columns: Collection[str]) -> Any:
        """Remove the unwanted columns that a collate function passed on, and name the labels."""
        if not isinstance(batch, MutableMapping):
            return batch
        for key in list(batch):
            if key in self.keys.aliases:
                batch.setdefault("labels", batch.pop(key))
            elif key in columns and not self.keys.keeps(key):
                del batch[key]
        return batch


def _collate_for(data: Batches, settings: Settings) -> _Collate:
    keys = Keys() if settings.consumer is None else settings.consumer.keys()
    return _Collate(data.collate, keys, settings.name)


def _read_table(
    rows: arrow.ArrowRows, collate: _Collate, floats: Any, indices: Sequence[int]
) -> CollatedBatch:
    table = rows.take(indices)
    if collate.function is not None:
        return read_batch(table.to_pylist(), collate, range(len(table)))
    batch = {}
    for key, column in zip(table.column_names, table.columns, strict=True):
        array = arrow.stack_column(column, floats)
        batch[key] = collate.stack(key, column.to_pylist()) if array is None else from_numpy(array)
    return CollatedBatch(collate.finish(batch, ()), len(table))
