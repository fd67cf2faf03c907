"""Read a config from YAML files and overrides, and expand its sweep. This imports nothing."""

import copy
import difflib
import hashlib
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from treadle.checkpoint.redaction import REDACTED, is_secret, redact
from treadle.errors import SettingError

Config = dict[str, Any]
SECTIONS = ("run", "seed", "model", "data", "trainer", "fit", "sweep")
PATH_KEYS = ("class_path", "function_path")
OBJECT_KEYS = (*PATH_KEYS, "init_args", "args", "dict_kwargs")
# What a section means when it is only text.
SHORT_FORMS = {"run": "path", "model": "class_path", "data": "class_path"}
SUFFIXES = (".yaml", ".yml", ".json")
TAG = "tag:yaml.org,2002:"
# Unlike in YAML 1.1, 1e-3 is a number, while 010, 1:30 and dates are text. Python's None is null.
SCALARS = {
    "int": r"[-+]?(0|[1-9][0-9_]*|0x[0-9a-fA-F]+)",
    "float": r"[-+]?((\d[\d_]*\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.(inf|Inf))|\.(nan|NaN)",
    "null": r"~|null|Null|NULL|None|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "merge": r"<<",
}


class Loader(yaml.SafeLoader):
    """Reads plain data only, and refuses a key that is given twice."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(TAG + tag, re.compile(f"(?:{text})$")) for tag, text in SCALARS.items()]
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index] and key.value != "<<":
                problem = f"the key {key.value!r} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return node


def read_config(file: Path, overrides: Sequence[str]) -> Config:
    """Return the file's config, with each override or further file applied in turn."""
    config: Config = {"run": {"path": f"runs/{file.stem}"}, "seed": 0}
    for key, value in itertools.chain(_entries(file), _overrides(overrides)):
        section, *rest = str(key).split(".")
        require_known([section], SECTIONS, "")
        axes = config.setdefault("sweep", {})
        if section == "sweep":
            axes |= _axes(rest, value)
        else:
            axes.pop(_axis([section, *rest]), None)  # One value in place of the list.
            assign(config, [section, *rest], value)
    return config


def expand(config: Config) -> list[Config]:
    """Return a config for each combination of the sweep's values, with a folder of its own."""
    axes = config.pop("sweep", {})
    names = sorted(axes)  # So that a model is chosen before its arguments are set.
    ends = [name.rpartition(".")[2] for name in names]
    labels = ends if len(set(ends)) == len(ends) else names
    points: dict[str, Config] = {}
    for values in itertools.product(*(axes[name] for name in names)):
        point = copy.deepcopy(config)
        for name, value in zip(names, values, strict=True):
            assign(point, name.split("."), value)
        texts = map(_folder_text, map(without_secrets, values, names))
        folder = ",".join(f"{label}={text}" for label, text in zip(labels, texts, strict=True))
        if folder.casefold() in points:
            raise SettingError(f"The sweep has {folder} twice. List each value once.")
        point["run"]["path"] = f"{point['run']['path']}/{folder}".removesuffix("/")
        points[folder.casefold()] = point
    return list(points.values())


def assign(node: Any, path: Sequence[Any], value: Any, place: str = "") -> None:
    """Set the value at `path`, from which `init_args` may be left out. Mappings are merged."""
    key, *rest = path
    if not place and not rest and key in SHORT_FORMS and not isinstance(value, dict):
        rest = [SHORT_FORMS[key]]
    if isinstance(node, list) and str(key) in map(str, range(len(node))):
        key = int(key)
    elif not isinstance(node, dict):
        raise SettingError(f"{place} is {node!r:.60}, which has no {key!r}. Set it as a whole.")
    elif is_object(node) and key not in OBJECT_KEYS:
        key, rest = "init_args", list(path)
    old, place = node[key] if isinstance(node, list) else node.get(key), f"{place}.{key}".strip(".")
    if rest:
        node[key] = {} if old is None else old
        assign(node[key], rest, value, place)
    elif isinstance(old, dict) and isinstance(value, dict) and not is_object(value):
        for name, item in value.items():
            assign(old, [name], item, place)
    else:
        node[key] = _unshared(value)


def is_object(value: Any) -> bool:
    """Return whether a value names something to import."""
    return isinstance(value, dict) and any(key in value for key in PATH_KEYS)


def require_known(
    keys: Collection[Any], known: Collection[str], place: str, more: str = ""
) -> None:
    """Raise for the first key that is not `known`, with the one that was probably meant."""
    for key in keys:
        if key not in known:
            advice = suggestion(key, known) or f"The keys are: {', '.join(known) or 'none'}. "
            name = f"{place}.{key}".lstrip(".")
            raise SettingError(f"The config's key {name!r} is unknown. {advice}{more}".strip())


def suggestion(word: object, known: Collection[str]) -> str:
    """Return a sentence that names the closest of `known`, if any is close."""
    usual = {"learning_rate": "lr", "max_epochs": "epochs", "max_steps": "steps", "val": "valid"}
    word = str(word) if usual.get(str(word)) not in known else usual[str(word)]
    lowered = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), lowered, n=1)
    return f"Did you mean {lowered[close[0]]!r}? " if close else ""


def without_secrets(value: Any, name: object = "") -> Any:
    """Return a copy of a config, or of its value for `name`, that can be shared."""
    if is_secret(str(name), value):
        return REDACTED
    if isinstance(value, dict):
        return {key: without_secrets(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def _unshared(value: Any) -> Any:
    """Copy a value so that an override of one YAML alias leaves the others alone."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value


def _parse(text: bytes | str, source: object) -> Any:
    try:
        return _unshared(yaml.load(text, Loader))
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may be a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "Check its indentation, and that it has no tabs or no-break spaces."
        raise SettingError(f"{source}{line} is not valid YAML: {error.problem}. {advice}") from None
    except yaml.reader.ReaderError as error:
        raise SettingError(
            f"{source} cannot be read as text at position {error.position}. Save it as UTF-8."
        ) from None
    except RecursionError:
        raise SettingError(f"{source} has an alias inside its own anchor. Remove it.") from None


def _entries(file: Path) -> list[tuple[Any, Any]]:
    try:
        content = _parse(file.expanduser().read_bytes(), file)
    except OSError as error:
        raise SettingError(f"The config {file} cannot be read: {error.strerror}.") from None
    if not isinstance(content, dict):
        raise SettingError(f"{file} must be a YAML mapping, with keys such as model and data.")
    # The sweep goes last, so that it wins over a single value in the same file.
    entries = sorted(content.items(), key=lambda entry: str(entry[0]).startswith("sweep"))
    return [(key, value) for key, value in entries if value is not None]


def _overrides(arguments: Sequence[str]) -> Iterator[tuple[Any, Any]]:
    """Yield the keys and values of `--key=value`, `--key value`, `key=value` and further files."""
    remaining = iter(arguments)
    for argument in remaining:
        key, equals, text = argument.partition("=")
        if not equals and argument.endswith(SUFFIXES):
            yield from _entries(Path(argument))
            continue
        if not equals and not (key.startswith("--") and (text := next(remaining, ""))):
            raise SettingError(f"The override {key!r} has no value. Write --section.key=value.")
        key = key.removeprefix("--")
        yield key, text if key in ("run", "run.path") else _parse(text, f"The value of {key}")


def _axis(path: Sequence[str]) -> str:
    return ".".join(path).replace(".init_args", "")


def _axes(path: list[str], values: Any) -> dict[str, list[Any]]:
    """Return the sweep's lists by dotted key, whether they were written so or nested."""
    if isinstance(values, dict):
        inner = [_axes([*path, *str(key).split(".")], each) for key, each in values.items()]
        return {name: each for axes in inner for name, each in axes.items()}
    if not path or not isinstance(values, list) or not values:
        raise SettingError(
            f"{'.'.join(['sweep', *path])} is {values!r:.60}. A sweep gives each key a list of "
            "values, as in `sweep: {trainer.lr: [0.01, 0.1]}`."
        )
    require_known(path[:1], SECTIONS[1:-1], "sweep")
    return {_axis(path): values}


def _folder_text(value: Any) -> str:
    """Name a value in a way that no other value of the sweep affects, and any system takes."""
    if not isinstance(value, dict | list) and re.fullmatch(r"[\w.+-]{0,39}\w", str(value), re.A):
        return str(value)
    path = [value[key] for key in PATH_KEYS if key in value] if is_object(value) else []
    text = str(path[0]).rpartition(".")[2] if path else json.dumps(value, default=str)
    digest = hashlib.sha256(yaml.safe_dump(value, sort_keys=True).encode()).hexdigest()[:6]
    words = [] if isinstance(value, dict) and not path else re.findall(r"[A-Za-z0-9.]+", text)
    return f"{'-'.join(words)[:24]}-{digest}".lstrip("-")
