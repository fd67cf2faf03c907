"""Runs' settings as flat tables, and how they differ."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from treadle.report.text import ABSENT


def flatten(settings: Mapping[str, Any]) -> dict[str, str]:
    """Give each setting that has a value one line. Numbers keep all their digits.

    >>> flatten({"clip": [{"class": "ClipNorm", "limit": 1.0}], "steps": None, "betas": [0.9, 1]})
    {'clip': 'ClipNorm', 'clip / limit': '1.0', 'betas': '0.9, 1'}
    """
    return dict(line for name, value in settings.items() for line in _lines(name, value))


def compare(
    tables: Sequence[Mapping[str, str]],
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Split flat settings into those that differ between runs and those that all share.

    >>> compare([{"lr": "0.1", "seed": "0"}, {"lr": "0.2", "seed": "0", "clip": "1"}])
    ({'lr': ['0.1', '0.2'], 'clip': ['-', '1']}, {'seed': '0'})
    """
    names = dict.fromkeys(name for table in tables for name in table)
    rows = {name: [table.get(name, ABSENT) for table in tables] for name in names}
    differing = {name: values for name, values in rows.items() if len(set(values)) > 1}
    return differing, {name: values[0] for name, values in rows.items() if name not in differing}


def is_detail(name: str) -> bool:
    """Whether a line is one of the many that spell out the model or the data."""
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
