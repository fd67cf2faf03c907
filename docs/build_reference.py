"""Write reference.md from the signatures and docstrings: python docs/build_reference.py."""

import inspect
from pathlib import Path

import treadle as td
import treadle.sklearn

PAGE = Path(__file__).with_name("reference.md")
OPENING = """# Reference

Every public name, with the first paragraph of its docstring. `help(td.Trainer.fit)` shows the rest.
`python docs/build_reference.py` writes this page."""
# The subpackages under each heading. The names of any other go under the last.
SECTIONS = {
    "Data": ["data"],
    "Tasks": ["tasks", "multi_optimizer"],
    "Optimizers and schedules": ["optim"],
    "Callbacks": ["callbacks"],
    "Transforms and layers": ["transforms"],
    "Metrics and history": ["metrics", "history"],
    "Runs and weights": ["checkpoint", "transfer"],
    "Diagnosis and reports": ["diagnose", "report"],
    "Loggers": ["loggers"],
    "Distributed training": ["distributed"],
    "Ensembles": ["ensemble"],
    "Errors": ["errors"],
    "Extending": [],
}


class Shown(str):
    """A default that is printed without quotes."""

    __repr__ = str.__str__


def default_of(parameter):
    """Return a default in a form that holds no memory address."""
    value = parameter.default
    if inspect.isroutine(value):
        return Shown(value.__name__)
    return Shown("...") if repr(value).startswith("<") and value is not parameter.empty else value


def signature(thing):
    """Return the parameters in brackets, without types. Errors and protocols get none."""
    if isinstance(thing, property) or thing in (td.Task, td.TrainerView):
        return ""
    if isinstance(thing, type) and issubclass(thing, Exception):
        return ""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=default_of(parameter))
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def entry(name, thing):
    summary = " ".join(inspect.getdoc(thing).split("\n\n")[0].split())
    return f"- `{name}{signature(thing)}`: {summary}"


def members(owner):
    """List a class's public methods, then its properties."""
    found = [(name, value) for name, value in inspect.getmembers(owner) if name[0] != "_"]
    found.sort(key=lambda item: isinstance(item[1], property))
    lower = owner.__name__.lower()
    return [
        "  " + entry(f"{owner.__name__ if inspect.ismethod(value) else lower}.{name}", value)
        for name, value in found
    ]


def build():
    sections = {title: [] for title in ["Trainer", *SECTIONS, "scikit-learn"]}
    titles = {package: title for title, packages in SECTIONS.items() for package in packages}
    titles["trainer"] = "Trainer"
    for name in sorted(td.__all__, key=str.lower):
        thing = getattr(td, name)
        lines = sections[titles.get(thing.__module__.split(".")[1], "Extending")]
        lines.append(entry(f"td.{name}", thing))
        if thing in (td.Trainer, td.Ensemble):
            lines += members(thing)
    for name in treadle.sklearn.__all__:
        thing = getattr(treadle.sklearn, name)
        sections["scikit-learn"].append(entry(f"treadle.sklearn.{name}", thing))
    parts = (f"## {title}\n\n" + "\n".join(lines) for title, lines in sections.items())
    return "\n\n".join([OPENING, *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build(), encoding="utf-8")
