"""Check every run of a config, then build and train each in turn."""

import copy
import gc
import os
import random
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from treadle.checkpoint import files
from treadle.checkpoint.storage.reader import read_description
from treadle.checkpoint.storage.run import Run
from treadle.configs.objects import (
    build,
    check_arguments,
    find,
    parameter_names,
    require_mapping,
    resolve,
)
from treadle.configs.reading import (
    OBJECT_KEYS,
    Config,
    expand,
    is_object,
    read_config,
    require_known,
    suggestion,
    without_secrets,
)
from treadle.engine.validation_sets import validation_sets
from treadle.errors import NonFiniteError, RunError, SettingError
from treadle.loggers.logger import Logger
from treadle.protocols import Callback, TrainerView
from treadle.trainer import Trainer

RESOLVED = "config.resolved.yaml"
METHODS = ("fit", "fit_one_cycle", "linear_probe", "fine_tune")
SETS = ("train", "valid", "test")
# A resume compares these by rules of its own, such as that a fit may grow longer, or ignores them.
NOT_COMPARED = {
    "trainer": ("lr", "metrics", "accumulate", "precision", "compile", "device", "parallel"),
    "fit": ("lr", "epochs", "steps", "batch_size", "shuffle", "valid_every", "progress"),
}


def plan(file: Path, overrides: Sequence[str]) -> list["Experiment"]:
    """Return the runs that a config describes, all checked. This imports what it names."""
    points = expand(read_config(file, overrides))
    folders = [str(Path.cwd()), str(file.expanduser().absolute().parent)]
    sys.path[:0] = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    return [Experiment(point) for point in points]


def train_all(experiments: Sequence["Experiment"], echo: Callable[[str], None]) -> None:
    """Train or resume each run. One that diverges does not stop the others."""
    diverged = []
    for number, experiment in enumerate(experiments, 1):
        name = without_secrets(experiment.config["run"]["path"])
        say = echo if os.environ.get("RANK", "0") == "0" else lambda _: None
        say(f"Run {number} of {len(experiments)}: {name}")
        try:
            experiment.train(say)
        except NonFiniteError as error:
            if len(experiments) == 1:
                raise
            say(str(error))
            diverged.append(name)
        except RunError as error:  # Its remedy is in Python's terms.
            python = r"Run\(path, resume=True, allow=(\[.*\])\)"
            raise RunError(re.sub(python, r'--run.allow="\1"', str(error))) from error
        gc.collect()  # A trainer is a cycle, which would hold its model during the next run.
    if diverged:
        raise NonFiniteError(f"These runs met a NaN or an infinity: {', '.join(diverged)}.")


class Experiment:
    """One run of a config, checked and ready to be built.

    Attributes:
        config: Its config, with the overrides, the sweep's values and the defaults filled in.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        if str(config["seed"]).isdecimal():
            config["seed"] = int(config["seed"])
        if type(seed := config["seed"]) is not int or not 0 <= seed < 2**32:
            raise SettingError(
                f"seed must be a whole number from 0 to 2**32 - 1, not {seed!r}. To try several, "
                "write `sweep: {seed: [0, 1]}`."
            )
        for name in ("model", "data"):
            section = require_mapping(config.get(name), name)
            known = OBJECT_KEYS if name == "model" else (*OBJECT_KEYS, *SETS)
            if not is_object(section):
                require_known(section, known, name)
            if "class_path" not in section and "train" not in section:
                raise SettingError(
                    f"The config has no {name}. Add `{name}: {{class_path: module.make_{name}}}`."
                )
        self._model, self._data = resolve(config["model"], "model"), resolve(config["data"], "data")

        trainer, fit = (require_mapping(config.get(name), name) for name in ("trainer", "fit"))
        self._method = fit.get("method", "fit")
        if self._method not in METHODS:
            advice = suggestion(self._method, METHODS) or f"Choose among {', '.join(METHODS)}."
            raise SettingError(f"fit.method={self._method!r} is unknown. {advice}".strip())
        names = [*parameter_names(Trainer.fit), *parameter_names(getattr(Trainer, self._method))]
        keys = {
            "trainer": _without(parameter_names(Trainer), "model", "seed", "run"),
            "fit": _without([*names, "method"], "self", "train", "valid"),
            "run": _without(parameter_names(Run), "config"),
            "": ["seed", "run", "model"],
        }
        for name, section in {"trainer": trainer, "fit": fit, "run": config["run"]}.items():
            for key in section:
                homes = [f"{home}.{key}".lstrip(".") for home in keys if key in keys[home]]
                if homes and key not in keys[name]:
                    raise SettingError(f"{name}.{key} is misplaced. Did you mean {homes[0]!r}?")
            require_known(section, keys[name], name)

        for name in trainer.keys() & {"loss", "task", "optimizer", "metrics"}:
            trainer[name] = _spelled_out(trainer[name], f"trainer.{name}")
        self._trainer = check_arguments(Trainer, trainer, "trainer")
        self._fit = check_arguments(Trainer.fit, fit, "fit")
        self._run = check_arguments(Run, config["run"], "run")

    def text(self) -> str:
        """Return the resolved config as YAML, without secrets."""
        config = self.config | {"run": dict(self.config["run"])}
        config["run"].pop("storage_options", None)
        return yaml.safe_dump(without_secrets(config), sort_keys=False, allow_unicode=True)

    def train(self, say: Callable[[str], None]) -> None:
        """Build everything, train or resume, and score the test set if there is one."""
        run, seed = self._make_run(), self.config["seed"]
        _seed_everything(seed)
        data = build(self._data)
        if not isinstance(data, Mapping) or "train" not in data:
            raise SettingError(
                f"data returned a {type(data).__name__} that has no 'train'. Return a dict, such "
                "as {'train': train, 'valid': valid}."
            )
        require_known(data, SETS, "data")
        if any(validation_sets(data.get("test"), data["train"])):  # A lone set has no name.
            raise SettingError(
                "data has several test sets, and a config scores one. Return one, and score the "
                "others with td.Trainer.from_run(...).evaluate."
            )
        _seed_everything(seed)  # Again: the weights must not depend on the data's draws.
        model = build(self._model)
        trainer = Trainer(model, **self._trainer.build(), seed=seed, run=run)
        arguments = self._fit.build()
        arguments.pop("method", None)
        own = arguments.pop("callbacks", [])
        callbacks = [*(own if isinstance(own, list | tuple) else [own]), _Keep(self.text(), run)]
        fit = getattr(trainer, self._method)
        fit(data["train"], data.get("valid"), callbacks=callbacks, **arguments)
        if data.get("test") is not None:
            shared = {k: v for k, v in arguments.items() if k in ("batch_size", "model_kwargs")}
            scores = trainer.evaluate(data["test"], stage="test", **shared).items()
            say("  ".join(f"test_{k} {v:.4g}" for k, v in scores if isinstance(v, float)))

    def _make_run(self) -> Run:
        arguments = self._run.build()
        allow = arguments.pop("allow", [])
        allow = [allow] if isinstance(allow, str) else [*allow]
        allow += [f"config.{name}.{key}" for name, keys in NOT_COMPARED.items() for key in keys]
        config = copy.deepcopy({key: item for key, item in self.config.items() if key != "run"})
        for name in NOT_COMPARED:  # Loggers do not affect the result, and may come and go.
            section = config[name] = config.get(name) or {}
            listed = section.pop("callbacks", None) or []
            listed = listed if isinstance(listed, list) else [listed]
            if kept := [each for each in listed if not _is_logger(each)]:
                section["callbacks"] = kept
        arguments.setdefault("resume", not arguments.get("numbered"))
        return Run(**arguments, config=config, allow=[*allow, "config.seed"])


class _Keep(Callback):
    """Writes the resolved config into the run folder, once the run has accepted it."""

    main_process_only = True

    def __init__(self, text: str, run: Run) -> None:
        self._text, self._config = text, run.config

    def before_fit(self, trainer: TrainerView) -> None:
        folder = trainer.run_folder
        if folder and read_description(folder).get("config") == self._config:
            with files.replacing(folder / RESOLVED) as partial:
                partial.write_text(self._text, encoding="utf-8")

    after_fit = before_fit


def _spelled_out(value: Any, place: str) -> Any:
    """Turn import paths into objects: a class is called, and a function is passed as it is."""
    if isinstance(value, list):
        return [_spelled_out(item, place) for item in value]
    if isinstance(value, dict) and not value.keys() & set(OBJECT_KEYS):
        return {key: _spelled_out(item, place) for key, item in value.items()}
    parts = value.split(".") if isinstance(value, str) else []
    if len(parts) > 1 and all(map(str.isidentifier, parts)):
        return {"class_path" if isinstance(find(value, place), type) else "function_path": value}
    return value


def _is_logger(value: Any) -> bool:
    target = find(value["class_path"], "") if is_object(value) and "class_path" in value else None
    return isinstance(target, type) and issubclass(target, Logger)


def _without(names: list[str], *others: str) -> list[str]:
    return [name for name in dict.fromkeys(names) if name not in others]


def _seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
