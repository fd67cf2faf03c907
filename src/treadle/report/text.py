"""Format numbers, names and settings for the report and the terminal."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

ABSENT = "-"
# Controls, lone surrogates from undecodable file names, line breaks, and marks that reorder text.
_UNSAFE = ("Cc", "Cs", "Cn", "Zl", "Zp", "Cf")


def printable(text: object) -> str:
    r"""Escape the characters that could steer a terminal or break a file.

    >>> print(printable("größe\x1b[2J\n"))
    größe\x1b[2J\n
    """
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in _UNSAFE else character
        for character in str(text)
    )


def format_value(value: object) -> str:
    """Return a value as short text, with numbers to four digits.

    >>> [format_value(value) for value in (0.123456, 3e-05, 12000, 12345.6, None)]
    ['0.1235', '3e-05', '12,000', '12,346', '-']
    """
    if value is None:
        return ABSENT
    if type(value) is int or (isinstance(value, float) and 1e3 <= abs(value) < 1e9):
        return f"{value:,.0f}"
    return f"{value:.4g}" if isinstance(value, float) else printable(value)


def format_briefly(value: object, width: int = 40) -> str:
    """Return a config's value for a table cell: with all its digits, but without a long middle.

    >>> format_briefly(0.123456), format_briefly("data/images/large.npz", 11)
    ('0.123456', 'data...npz')
    """
    text, end = ABSENT if value is None else printable(value), (width - 3) // 2
    return text if len(text) <= width else f"{text[:end]}...{text[1 - end :]}"


def format_duration(seconds: float) -> str:
    """Return a length of time in the unit that suits it.

    >>> format_duration(0.25), format_duration(200), format_duration(9000)
    ('0.25 s', '3.3 min', '2.5 h')
    """
    if seconds < 100:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def flatten_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return one line for each setting that has a value. Numbers keep all their digits.

    >>> flatten_settings({"clip": [{"class": "ClipNorm", "limit": 1.0}], "a": None, "b": [0.9, 1]})
    {'clip': 'ClipNorm', 'clip / limit': '1.0', 'b': '0.9, 1'}
    """
    return dict(line for name, value in settings.items() for line in _lines(name, value))


def compare_settings(
    tables: Sequence[Mapping[str, str]],
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Split flat settings into those that differ between runs and those that all share.

    >>> compare_settings([{"lr": "0.1", "seed": "0"}, {"lr": "0.2", "seed": "0", "clip": "1"}])
    ({'lr': ['0.1', '0.2'], 'clip': ['-', '1']}, {'seed': '0'})
    """
    names = dict.fromkeys(name for table in tables for name in table)
    rows = {name: [table.get(name, ABSENT) for table in tables] for name in names}
    differing = {name: values for name, values in rows.items() if len(set(values)) > 1}
    return differing, {name: values[0] for name, values in rows.items() if name not in differing}


def is_detail(name: str) -> bool:
    """Return whether a line is one of the many that spell out the model or the data."""
    return name.startswith(("model / layers", "model / tensors", "data /", "frozen"))


def _lines(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _lines(name if key == "class" else f"{name} / {key}", item)
    elif not isinstance(value, list):
        if value is not None:
            yield name, str(value)
    elif any(isinstance(item, Mapping) for item in value):
        for number, item in enumerate(value, 1):
            yield from _lines(name if len(value) == 1 else f"{name} {number}", item)
    elif value:
        yield name, ", ".join(map(str, value))
