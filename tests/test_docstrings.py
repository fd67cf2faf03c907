"""`help()` on anything public explains each of its arguments."""

import inspect
import re

import pytest

import treadle as td
import treadle.sklearn

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (td, treadle.sklearn)
    for name in module.__all__
} | {
    f"{owner.__name__}.{name}": member
    for owner in (td.Trainer, td.Ensemble)
    for name, member in inspect.getmembers(owner)
    if not name.startswith("_")
}


def arguments_of(thing):
    takes_none = isinstance(thing, property) or thing in (td.Task, td.TrainerView)
    if takes_none or (isinstance(thing, type) and issubclass(thing, Exception)):
        return set()
    return set(inspect.signature(thing).parameters) - {"self"}


def names_in(docstring):
    """Return the words in backticks, and those that head an entry such as `a, b: Text`."""
    prose = docstring.partition(">>>")[0]
    heads = re.findall(r"^ +([\w*, ]+)(?::|,$)", prose, re.MULTILINE)
    return set(re.findall(r"\w+", " ".join(heads + re.findall(r"`([^`]+)`", prose))))


def test_only_entries_and_backticks_count_as_names():
    docstring = "Fit a model to `data`.\n\nArgs:\n    lr, **more: The step size.\n\n>>> f(`x`)"
    assert names_in(docstring) == {"data", "lr", "more"}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_docstring_names_each_argument(name):
    thing = PUBLIC[name]
    assert thing.__doc__
    missing = arguments_of(thing) - names_in(inspect.getdoc(thing))
    assert not missing, f"The docstring of {name} does not name {sorted(missing)}."
