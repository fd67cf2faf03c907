"""Check that tables have the columns that the model was trained on, in the same order."""

from collections.abc import Iterator, Mapping
from typing import Any

from treadle.data.arrays import is_array, pandas_types, table_types
from treadle.errors import DataError

# The names of each table's columns, by the table's position in the data.
Columns = Mapping[str, tuple[str, ...]]


def columns_of(data: Any) -> Columns:
    """Return the column names of the tables in tuples and dicts. A named Series is one column.

    A position is the dict keys and a number, so inputs have the same one with or without a target.

    >>> import pandas as pd
    >>> frame = pd.DataFrame({"a": [1], "b": [2]})
    >>> columns_of(({"wide": frame}, frame.a))
    {'wide/0': ('a', 'b'), '0': ('a',)}
    """
    return {
        position: names for position, array in _positions(data) if (names := column_names(array))
    }


def column_names(table: Any) -> tuple[str, ...]:
    """Return the column names of a table, or `()` for anything else."""
    if not isinstance(table, table_types()):
        return ()
    if len(table.shape) == 1:
        return () if table.name in (None, "") else (str(table.name),)
    return tuple(
        map(str, table.column_names if hasattr(type(table), "column_names") else table.columns)
    )


def check_columns(name: str, known: Columns, found: Columns, retraining: bool = False) -> None:
    """Raise if a table has only some of the `known` columns, or has them in another order.

    With `retraining`, other columns are allowed, but the same ones in another order are not.
    """
    for position in found.keys() & known.keys():
        old, new = known[position], found[position]
        mixed = set(old) == set(new) if retraining else set(old) & set(new)
        swapped = new in known.values() and old in found.values()
        # A Series is often named after a column that it was computed from.
        if new != old and (swapped or (mixed and min(len(old), len(new)) > 1)):
            raise _mismatch(name, old, new)


def check_lone_rows(name: str, known: Columns, data: Any) -> None:
    """Raise if a Series is one row of a known table, with its labels in another order."""
    for position, array in _positions(data):
        old = known.get(position, ())
        if isinstance(array, pandas_types()) and array.shape == (len(old),):
            new = tuple(map(str, array.index))
            if new != old and len(old) > 1 and set(new) & set(old):
                raise _mismatch(name, old, new)


def _positions(data: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    items, number = [data], 0
    while items:
        item = items.pop(0)
        if isinstance(item, tuple):
            items[:0] = item
        elif isinstance(item, Mapping) and not is_array(item):
            for key, inner in item.items():
                yield from _positions(inner, f"{prefix}{key}/")
        else:
            yield f"{prefix}{number}", item
            number += 1


def _mismatch(name: str, known: tuple[str, ...], found: tuple[str, ...]) -> DataError:
    return DataError(
        f"`{name}` has the columns {list(found)!r:.300}, but the model was trained on "
        f"{list(known)!r:.300}. Select the same columns, in the same order."
    )
