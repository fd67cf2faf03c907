"""Read the columns of a pandas or polars table as numbers and categories."""

import warnings
from collections.abc import Hashable
from datetime import timedelta
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from treadle.errors import DataError, TreadleWarning

Kind = Literal["number", "date", "category", "number or category", "date or category", "ignored"]
# How files spell a missing value. polars leaves these as text, and with them the whole column.
GAPS = ["", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null"]


def as_frame(X: Any) -> pd.DataFrame | None:
    """Return a pandas or polars DataFrame as a pandas one, and `None` for anything else."""
    if isinstance(X, pd.DataFrame):
        return X
    if not hasattr(X, "get_columns"):
        return None
    columns = {}
    for column in X.get_columns():  # `to_pandas` would need pyarrow.
        values = column.to_list() if column.dtype.is_nested() else column.to_numpy()
        declared = column.dtype.base_type().__name__ in ("Categorical", "Enum")
        columns[column.name] = pd.Series(values, dtype="category" if declared else None)
    return pd.DataFrame(columns)


class Columns:
    """Finds what each column holds, and reads the columns of later tables in the same way.

    Args:
        frame: The table of the first fit.
        numeric_categories: Whether a categorical column of numbers is read as numbers.

    >>> frame = pd.DataFrame({"age": ["31", "NA"], "town": ["Ely", None]})
    >>> Columns(frame, False)(frame).to_numpy().tolist()
    [[31.0, 'Ely'], [nan, '']]
    """

    def __init__(self, frame: pd.DataFrame, numeric_categories: bool) -> None:
        self.names = list(frame.columns)
        self.kinds = [_kind(column, numeric_categories) for _, column in frame.items()]
        self._spellings = {
            place: Spellings(frame.iloc[:, place])
            for place, kind in enumerate(self.kinds)
            if kind == "category"
        }

    def __call__(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return columns of numbers, in which a gap is NaN, and of categories, where it is `""`.

        Each is labelled with the position of the column that it comes from.
        """
        if set(self.kinds) == {"number"} and all(map(_is_plain, set(frame.dtypes))):
            return frame.set_axis(range(frame.shape[1]), axis=1)
        read = [
            pd.Series(values, name=place)
            for place, (name, kind) in enumerate(zip(self.names, self.kinds, strict=True))
            for values in _read(frame.iloc[:, place], name, kind, self._spellings.get(place))
        ]
        return pd.concat(read, axis=1) if read else pd.DataFrame(index=range(len(frame)))


class Spellings:
    """Recognizes a column's categories after a change of type, as from "007" to 7 or 1 to True.

    Text is compared with text by its letters alone: "1.10" is not "1.1".
    """

    def __init__(self, column: pd.Series) -> None:
        self.text = _is_text(column)
        words = _words(column, column.name)[1].drop_duplicates()
        values = _values(words).dropna().drop_duplicates(keep=False)
        self.words = dict(zip(values, words[values.index], strict=True))
        present = words[words != ""]
        self.known, self.numerals = {"", *present}, _values(present).notna().mean()

    def __call__(self, column: pd.Series, words: pd.Series, name: Hashable) -> pd.Series:
        """Return the `words` of a later column as the first fit spelled them."""
        if self.text and _is_text(column):
            return words
        if self.words:
            words = pd.Series(map(self.words.get, _values(words), words), dtype=object)
        # Codes in place of labels, or the reverse, would all pass for unseen categories.
        unseen = words[~words.isin(self.known)]
        numerals = _values(unseen).notna()
        codes = self.text and self.numerals < 0.5 and numerals.any() and numerals.all()
        labels = self.numerals == 1 and not numerals.any() and len(unseen) == (words != "").sum()
        if len(unseen) and (codes or labels):
            raise DataError(
                f"Column {name!r} of X holds {unseen.iloc[0]:.40}, but in the first fit it held "
                f"{'text' if codes else 'codes'} such as {max(self.known)!r:.40}. Pass its "
                "categories in the form that they had then."
            )
        return words


def _is_text(column: pd.Series) -> bool:
    return all(isinstance(value, str | bytes) for value in column.dropna().unique())


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _kind(column: pd.Series, numeric_categories: bool) -> Kind:
    if column.isna().all():
        return "ignored"
    if column.dtype.kind in "biufcmM":
        return "date" if column.dtype.kind == "M" else "number"
    places, words = _words(column, column.name)
    present = words != ""
    counts = np.bincount(places, minlength=len(words)) * present
    numbers = _numbers(words).notna()
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "number" if numeric_categories and numbers[present].all() else "category"
    if not present.any():
        return "ignored"
    if numbers[present].all():
        return "number"
    dates = _dates(words).notna()
    if dates[present].all():
        return "date"
    if counts[numbers].sum() > counts.sum() / 2:
        return "number or category"
    if counts[dates].sum() > counts.sum() / 2:
        return "date or category"
    figures = words.str.fullmatch(r"[\W\d]+")
    if figures.sum() > 20 and counts[figures].sum() > counts.sum() / 2:
        warnings.warn(
            f"Column {column.name!r} of X holds text such as {words[figures].iloc[0]!r}, so it is "
            "read as categories. Convert it if it holds numbers or dates, and otherwise make it "
            "categorical.",
            TreadleWarning,
            stacklevel=2,
        )
    return "category"


def _read(column: pd.Series, name: Hashable, kind: Kind, spellings: Spellings | None) -> list[Any]:
    """Return the arrays that stand for a column."""
    if kind == "ignored":
        return []
    if kind == "date" and column.dtype.kind == "M":
        return _calendar(pd.to_datetime(column, utc=True))
    if kind == "number" and column.dtype.kind == "m":
        return [column.dt.total_seconds().to_numpy(float, na_value=np.nan)]
    if kind == "number" and column.dtype.kind in "biufc":
        return [column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy()]
    places, words = _words(column, name)
    if spellings is not None:
        return [pd.Categorical(spellings(column, words, name))[places]]
    parsed = _dates(words) if kind.startswith("date") else _numbers(words)
    others = words.where(parsed.isna(), "")
    if kind == "number or category":
        return [parsed.to_numpy()[places], pd.Categorical(others)[places]]
    if kind == "date or category":
        return [*_calendar(parsed.iloc[places]), pd.Categorical(others)[places]]
    if len(wrong := others[others != ""]):
        raise DataError(
            f"Column {name!r} of X holds {wrong.iloc[0]!r:.40}, but held {kind}s in the first "
            f"fit. Pass a {kind}, or a missing value."
        )
    if kind == "date":
        return _calendar(parsed.iloc[places])
    values = parsed.to_numpy()[places]
    whole = (np.abs(values) < 2**53).all() and (values % 1 == 0).all()
    return [values.astype(np.int64) if whole else values]  # They may be indices.


def _words(column: pd.Series, name: Hashable) -> tuple[NDArray[Any], pd.Series]:
    """Return each row's place among the distinct values, and those as text. A gap is `""`."""
    try:
        places, distinct = pd.factorize(column)
    except (TypeError, NotImplementedError) as error:
        raise DataError(
            f"Column {name!r} of X holds lists or other containers. Give each of their items a "
            "column, or drop it."
        ) from error
    words = pd.Series([*map(_word, distinct), ""], dtype=object)
    return places % len(words), words.mask(words.isin(GAPS), "")


def _word(value: Any) -> str:
    if isinstance(value, timedelta | np.timedelta64):
        value = pd.Timedelta(value).total_seconds()
    # One gap makes floats of a column of integers, which must remain the same categories.
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    return str(int(value) if whole else text).strip()


def _values(words: pd.Series) -> pd.Series:
    """Return the number or the date that each word spells, if any."""
    numbers = _numbers(words)
    exact = numbers.abs() < 2**53  # Longer codes would round to each other.
    return numbers.astype(object).where(exact, _dates(words).astype(object))


def _numbers(words: pd.Series) -> pd.Series:
    digits = words.str.lower().map(lambda word: {"true": "1", "false": "0"}.get(word, word))
    return pd.to_numeric(digits, errors="coerce").astype(float)


def _dates(words: pd.Series) -> pd.Series:
    """Parse ISO 8601 alone: 01/02/2024 has two meanings."""
    dated = words.where(words.str.match(r"\d{4}-\d\d"))
    return pd.to_datetime(dated, format="ISO8601", errors="coerce", utc=True)


def _calendar(dates: pd.Series) -> list[Any]:
    """Return the time itself, and its place in the year, the week and the day."""
    days = (dates - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds() / 86_400
    parts = days, dates.dt.day_of_year, dates.dt.day_of_week, dates.dt.hour + dates.dt.minute / 60
    return [part.to_numpy(float, na_value=np.nan) for part in parts]
