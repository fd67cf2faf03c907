"""Check what a config names against its signature, with jsonargparse, and build it later."""

import copy
import importlib
import inspect
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NoReturn

from jsonargparse import ArgumentError, ArgumentParser, Namespace
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from treadle.checkpoint.redaction import REDACTED, redact
from treadle.configs.reading import OBJECT_KEYS, PATH_KEYS, is_object, require_known, suggestion
from treadle.errors import SettingError

GROUP = "arguments"
SCALAR = bool | int | float | str | None


@dataclass
class Arguments:
    """Checked keyword arguments, of which nothing has been built yet.

    Attributes:
        parser: Knows the types of those in `typed`.
        others: Those that hold `Recipe`s, and those without a type.
    """

    parser: ArgumentParser
    typed: Namespace
    others: dict[str, Any]

    def build(self) -> dict[str, Any]:
        """Return the arguments, with every object in them built."""
        typed = self.parser.instantiate(self.typed).get(GROUP, Namespace())
        return typed.as_dict() | build(self.others)


@dataclass
class Recipe:
    """A class or function with its arguments. If it is not `called`, it is itself the value."""

    target: Callable[..., Any]
    called: bool
    keywords: Arguments
    positional: list[Any] = field(default_factory=list)


def build(value: Any) -> Any:
    """Return `value` with each `Recipe` in it built."""
    if isinstance(value, list):
        return [build(item) for item in value]
    if isinstance(value, dict):  # The order of a file's keys must not change the random draws.
        built = {key: build(value[key]) for key in sorted(value, key=str)}
        return {key: built[key] for key in value}
    if not isinstance(value, Recipe):
        return value
    bound = partial(value.target, *build(value.positional), **value.keywords.build())
    return bound() if value.called else bound if bound.args or bound.keywords else value.target


def resolve(value: Any, place: str) -> Any:
    """Return `value` with a `Recipe` for each object, whose defaults are written into `value`."""
    if isinstance(value, list):
        return [resolve(item, f"{place}.{index}") for index, item in enumerate(value)]
    if is_object(value):
        return _recipe(value, place)
    if isinstance(value, dict):
        near = [key for key in value if get_close_matches(str(key), PATH_KEYS, cutoff=0.88)]
        require_known(near, PATH_KEYS, place)
        if "init_args" in value:
            raise SettingError(f"{place} has init_args but no class_path. Name what to call.")
        return {key: resolve(item, f"{place}.{key}") for key, item in value.items()}
    if isinstance(value, str) and REDACTED in value:
        raise SettingError(f"{place} was a secret, and was not stored. Pass --{place}=VALUE.")
    return value


def check_arguments(target: Callable[..., Any], given: dict[str, Any], place: str) -> Arguments:
    """Check and convert the values by `target`'s type hints. `given` gains what is resolved."""
    resolved = {name: resolve(value, f"{place}.{name}") for name, value in given.items()}
    own, known = _parameters(target), parameter_names(target)
    typed = {
        name: value
        for name, value in given.items()
        if name in known and resolved[name] == value and _needs_check(value, own.get(name))
    }
    parser, _ = _parser(target, frozenset(known).difference(typed))
    try:
        parsed = parser.parse_object({GROUP: copy.deepcopy(typed)} if typed else {})
    except ArgumentError as error:
        _refuse(str(error), parser, typed, place)
    for name, value in typed.items():  # "8" and 8 are the same config.
        if isinstance(value, str) and type(number := parsed[GROUP][name]) in (bool, int, float):
            given[name] = number
    return Arguments(parser, parsed, {k: v for k, v in resolved.items() if k not in typed})


def parameter_names(target: Callable[..., Any]) -> list[str]:
    """List the keywords that `target` takes, with those that it passes on through `**kwargs`."""
    own = _parameters(target)
    found = [name.split(".")[1] for name in _parser(target, frozenset())[1]]
    starred = {
        name for name, each in own.items() if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    return [name for name in dict.fromkeys([*own, *found]) if name not in starred]


def require_mapping(value: Any, place: str) -> dict[str, Any]:
    """Return a section's keys and values. An empty section has none."""
    if not isinstance(value, dict | None):
        raise SettingError(f"{place} must be a mapping of `key: value` lines, not {value!r:.60}.")
    return value or {}


def find(path: object, place: str) -> Any:
    """Import and return what a dotted path names."""
    if not isinstance(path, str) or not all(map(str.isidentifier, path.split("."))):
        raise SettingError(f"{place} must be an import path such as torch.nn.ReLU, not {path!r}.")
    first, *names = path.split(".")
    if find_spec(first) is None:
        raise SettingError(
            f"{place} is {path!r}, but there is no module {first!r}. Install it, or put {first}.py "
            "in the working directory or beside the config."
        )
    found = importlib.import_module(first)  # An error in the user's module keeps its traceback.
    for name in names:
        is_package = hasattr(found, "__path__")
        if not hasattr(found, name) and is_package and find_spec(f"{found.__name__}.{name}"):
            importlib.import_module(f"{found.__name__}.{name}")
        if not hasattr(found, name):
            advice = suggestion(name, dir(found))
            raise SettingError(f"{place} is {path!r}, but there is no {name!r}. {advice}".strip())
        found = getattr(found, name)
    return found


def _needs_check(value: Any, parameter: inspect.Parameter | None) -> bool:
    if parameter is None:
        return True
    default = parameter.default
    if isinstance(default, SCALAR) and default == value:  # Even if it does not fit the hint.
        return False
    # Without a hint, jsonargparse would read a quoted "no" or "1" as YAML once more.
    has_type = parameter.annotation is not parameter.empty or isinstance(default, int | float)
    return has_type or not isinstance(value, str)


def _refuse(message: str, parser: ArgumentParser, typed: dict[str, Any], place: str) -> NoReturn:
    """Raise jsonargparse's error with the config's own names, and with advice."""
    if unknown := re.search(r"does not accept option '(.*?)'", message):  # In a dataclass.
        parent, _, name = unknown[1].rpartition(".")
        fields = parser.get_defaults().get(f"{GROUP}.{parent}")
        if isinstance(fields, Namespace):
            require_known([name], list(vars(fields)), f"{place}.{parent}")
    problem = " ".join(message.split()).replace(f"{GROUP}.", f"{place}.")
    problem = problem.replace(f"Group '{GROUP}'", place).removeprefix("Parser key ")
    lists = [k for k, v in typed.items() if isinstance(v, list) and f'.{k}"' in problem]
    advice = [f" To try each value, write `sweep: {{{place}.{k}: [...]}}`." for k in lists]
    raise SettingError(f"In the config, {redact(problem):.400}.{''.join(advice)}") from None


def _recipe(node: dict[str, Any], place: str) -> Recipe:
    key = next(key for key in PATH_KEYS if key in node)
    others = [name for name in OBJECT_KEYS if name == key or name not in PATH_KEYS]
    require_known(node, others, place, "Arguments go under init_args.")
    target = find(node[key], f"{place}.{key}")
    if not callable(target):
        raise SettingError(f"{place}.{key} must name a class or a function, not {node[key]!r}.")
    # These are built by the trainer, which has the parameters and the optimizer.
    is_factory = isinstance(target, type) and issubclass(target, Optimizer | LRScheduler)
    called = key == "class_path" and not is_factory
    given = require_mapping(node.pop("init_args", None), f"{place}.init_args")
    unchecked = require_mapping(node.get("dict_kwargs"), f"{place}.dict_kwargs")
    positional = node.get("args", [])
    if not isinstance(positional, list):
        raise SettingError(f"{place}.args must be a list of positional arguments.")

    _check_names(target, given, place)
    keywords = check_arguments(target, given, place)
    keywords.others |= resolve(unchecked, f"{place}.dict_kwargs")
    if called:
        defaults = _defaults(target, len(positional), given | unchecked, place)
        # An upgrade that adds an argument to one of these must not refuse a resume.
        if not str(getattr(target, "__module__", "")).startswith(("torch.", "treadle.")):
            given = given | defaults
    if given:
        node["init_args"] = given
    return Recipe(target, called, keywords, resolve(positional, f"{place}.args"))


def _check_names(target: Callable[..., Any], given: Collection[str], place: str) -> None:
    names = parameter_names(target)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in _parameters(target).values())
    if inspect.isbuiltin(target):
        return
    if takes_any and getattr(target, "__module__", "").startswith("treadle."):
        return  # It passes further options on to torch or a service, which check them.
    more = "Arguments that the signature does not name go under dict_kwargs." if takes_any else ""
    require_known(given, names, place, more)


def _defaults(
    target: Callable[..., Any], positional: int, given: Collection[str], place: str
) -> dict[str, Any]:
    """Return the plain defaults of the arguments that are not given. Raise if one has none."""
    defaults = {}
    for name, each in list(_parameters(target).items())[positional:]:
        if name in given or each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            continue
        if each.default is each.empty:
            raise SettingError(
                f"{place} lacks the argument {name!r}. Add it under init_args. To pass a function "
                "or class without calling it, write function_path in place of class_path."
            )
        if type(each.default) in SCALAR.__args__:
            defaults[name] = each.default
    return defaults


def _parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(target).parameters)
    except ValueError:  # Written in C.
        return {}


@cache
def _parser(target: Callable[..., Any], skip: frozenset[str]) -> tuple[ArgumentParser, list[str]]:
    parser = ArgumentParser(exit_on_error=False)
    is_class = isinstance(target, type)
    add: Any = parser.add_class_arguments if is_class else parser.add_function_arguments
    starred = [n for n, each in _parameters(target).items() if each.kind is each.VAR_POSITIONAL]
    left_out: set[Any] = {*skip, *starred}
    return parser, add(target, GROUP, skip=left_out, instantiate=False, fail_untyped=False)
