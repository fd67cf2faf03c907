"""Read a run folder for the report and the command line, without loading the weights."""

import json
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from treadle.checkpoint import files
from treadle.checkpoint.config import flatten
from treadle.checkpoint.files import DamagedError, PathLike
from treadle.checkpoint.format.checkpoint import STATE, Checkpoint
from treadle.checkpoint.format.codec import decode
from treadle.checkpoint.format.history_log import LOG
from treadle.checkpoint.storage import retention
from treadle.checkpoint.storage.reader import RUN_FILE, StoredRun, folder_of
from treadle.checkpoint.storage.remote import bucket_of
from treadle.checkpoint.storage.run import Run
from treadle.diagnose.record import ActivationRecord
from treadle.engine.timing import ACTIVITIES
from treadle.errors import RunError, SettingError
from treadle.history import History
from treadle.paths import bare_urls
from treadle.report.text import flatten_settings

Row = dict[str, float]


@dataclass(frozen=True)
class Measurements:
    """A checkpoint's timing, activations and arrays, or the `problem` with reading them."""

    timing: dict[str, float]
    activations: list[ActivationRecord]
    problem: str | None = None
    arrays: dict[str, Any] = field(default_factory=dict)


class RunRecord:
    """A run as it stands now. It takes no lock and writes nothing.

    Attributes:
        name: What the run is called: by default, its folder's name.
        history: As far as it was written.
        description: The settings, versions, seed and model summary.
        config: The user's settings, by dotted names such as `config.model.width`.
        launches: The command and git commit of the start, and of each resume that differed.
        checkpoints: Oldest first.
    """

    def __init__(self, run: PathLike, name: str | None = None) -> None:
        stored = StoredRun(run)  # Afresh, as the run may have ended since it was opened.
        self.path, self.storage = stored.path, stored.storage
        self.name = name or Path(stored.location).name
        self.description, self.settings = stored.description, stored.settings
        # The names are as short as those that the command line takes.
        self.config = {k.replace(".init_args.", "."): v for k, v in flatten(stored.config).items()}
        self.launches = stored.launches
        self.history: History = stored.history
        self.checkpoints = stored.checkpoints

    @property
    def status(self) -> str:
        """How the latest fit ended. It is `unfinished` while it runs, or if it was killed."""
        ending = (self.description.get("outcome") or {}).get("ending")
        return {None: "unfinished", "left": "stopped"}.get(ending, str(ending))

    @property
    def reason(self) -> str | None:
        """What stopped the latest fit early, or the error that ended it."""
        return (self.description.get("outcome") or {}).get("reason")

    @property
    def notes(self) -> list[str]:
        """Remarks for the reader that are not findings."""
        notes = [self.measurements.problem]
        if self.status == "unfinished":
            notes.append("The latest fit has not ended: it is in progress, or it was killed.")
        elif self.status != "crashed" and self.reason:
            notes.append(f"Stopped early: {self.reason}")
        return [note for note in notes if note]

    @property
    def step(self) -> int:
        """The latest update on record."""
        count = self.history.step_count
        return int(self.history.step_columns(count - 1)["step"][0]) if count else 0

    @cached_property
    def comparable_after(self) -> int:
        """The last step trained with another loss or other data, as in pretraining; else 0."""
        steps = [
            each.info["step"]
            for each in self.checkpoints
            for name in ("loss", "data")
            if "settings" in each.info and each.info["settings"][name] != self.settings.get(name)
        ]
        return max(steps, default=0)

    @cached_property
    def best(self) -> Row | None:
        """The epoch that a callback kept, else the best by the run's monitor or validation loss."""
        rows = [row for row in self.history.rows if row["step"] > self.comparable_after]
        if marked := [row for row in rows if row["step"] == self.history.best_step]:
            return marked[0]
        ranked = retention.rankings(self.checkpoints)
        info = ranked[0][0].info if ranked else {"monitor": "valid_loss", "mode": "min"}
        scored = [row for row in rows if math.isfinite(row.get(info["monitor"], math.nan))]
        sign = 1 if info["mode"] == "min" else -1
        return min(scored, key=lambda row: sign * row[info["monitor"]], default=None)

    @property
    def scores(self) -> Row:
        """The losses and validation metrics of the best epoch, or else of the latest."""
        row = self.best or next(reversed(self.history.rows), {})
        names = [name for name in row if name == "train_loss" or name.startswith("valid_")]
        return {name: float(row[name]) for name in names}

    @property
    def tests(self) -> dict[str, Any]:
        """The results of the latest `evaluate(stage="test")`."""
        return {name: value for name, value in self._latest_test.items() if type(value) is not list}

    @property
    def _latest_test(self) -> dict[str, Any]:
        latest: Any = next(reversed(self.description.get("tests", [])), {"results": {}})
        return {f"test_{name}": value for name, value in latest["results"].items()}

    @property
    def matrices(self) -> dict[str, Any]:
        """The metrics' matrices by title: the best epoch's or else the latest, and a test's."""
        arrays, when = self.measurements.arrays, "latest"
        kept = [each for each in self.checkpoints if "fit" in each.info] if arrays else []
        for each in kept:
            if self.best and each.info["step"] == self.best["step"]:
                with suppress(RunError):
                    arrays, when = _measurements(each).arrays, "best"
        titled = {f"{name}, {when} epoch": value for name, value in arrays.items()}
        found = {name: np.array(value) for name, value in (titled | self._latest_test).items()}
        return {name: value for name, value in found.items() if value.ndim == 2 and value.size}

    @property
    def flat_settings(self) -> dict[str, str]:
        """The config, settings, model size, versions and launches, one to a line."""
        model = self.description.get("model", {}) | self.settings.get("model", {})
        more = {"version of": self.description.get("versions"), "launch": self.launches}
        config = {name: str(value) for name, value in self.config.items()}
        return config | flatten_settings(self.settings | {"model": model} | more)

    @cached_property
    def measurements(self) -> Measurements:
        """The timing and the activation statistics, as of the newest checkpoint."""
        # One from between fits lacks the callbacks that were passed to a single fit.
        newest = [each for each in self.checkpoints if "fit" in each.info] or self.checkpoints
        try:
            return _measurements(newest[-1]) if newest else Measurements({}, [])
        except RunError as error:  # The curves are still worth showing.
            problem = str(error).replace(f"{self.path}{os.sep}", "")
            return Measurements({}, [], f"Timing and activations are left out: {problem}")

    def summary(self) -> dict[str, Any]:
        """Return the run's status and scores as one table row."""
        rows = self.history.rows
        with files.reporting("read", self.path):
            written = [path for name in (RUN_FILE, LOG) if (path := self.path / name).exists()]
            updated = max(path.stat().st_mtime for path in written)
        return {
            "name": self.name,
            "status": self.status,
            "epochs": int(rows[-1]["epoch"]) if rows else 0,
            "steps": self.step,
            "best_epoch": int(self.best["epoch"]) if self.best else None,
            **self.scores,
            **self.tests,
            "lr": self.settings.get("lr"),
            "seconds": float(sum(row.get("seconds", 0) for row in rows)),
            "updated": datetime.fromtimestamp(updated).astimezone().isoformat(timespec="seconds"),
        }


def read_runs(runs: PathLike | Iterable[PathLike]) -> list[RunRecord]:
    """Read each run once, naming it by as much of its path as tells it from the others."""
    listed = runs if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
    paths = {Path(b.location) if (b := bucket_of(run)) else folder_of(run): run for run in listed}
    if not paths:
        raise SettingError("runs is empty. Pass a run's folder, or several.")
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [RunRecord(run, Path(*path.parts[-depth:]).as_posix()) for path, run in paths.items()]


def find_runs(place: str) -> dict[str, PathLike]:
    """Return the runs at or below a folder or a URL by their names, in order."""
    found: dict[str, PathLike]
    if bucket := bucket_of(place):
        names = sorted(Path(name).parent for name in bucket.files() if Path(name).name == RUN_FILE)
        inner = [name.as_posix() for name in names if name.parts]
        found = {bucket.name: place} if Path() in names else {}
        found |= {name: Run(place).inside(name) for name in inner}
    else:
        folder = files.as_path(place)
        found = {
            folder.resolve().name if path == folder else path.relative_to(folder).as_posix(): path
            for path in _run_folders(folder)
        }
    if not found:
        shown = bare_urls(place)
        raise RunError(f"{shown} holds no run: there is no {RUN_FILE} in it or below it.")
    return found


def _run_folders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        reason = "is not a folder" if folder.exists() else "does not exist"
        raise RunError(f"{folder} {reason}. Name a folder that holds runs.")
    found, seen = [], set()
    for parent, children, names in os.walk(folder, followlinks=True):
        place = Path(parent).resolve()
        children[:] = [] if place in seen else sorted(children)  # Links can lead in a circle.
        if RUN_FILE in names and place not in seen:
            found.append(Path(parent))
        seen.add(place)
    return found


def _measurements(checkpoint: Checkpoint) -> Measurements:
    """Decode some small branches of a state. Its tensor files may be huge, and are never loaded."""
    from safetensors import SafetensorError, safe_open

    checked = cache(checkpoint.checked)

    def fetch(at: list[str]) -> Any:
        if at[0] not in checkpoint.fingerprints:
            raise DamagedError(f"{checkpoint.path / STATE} names the unknown file {at[0]!r}.")
        with safe_open(checked(at[0]), "pt") as tensors:
            return tensors.get_tensor(at[1]).clone()

    path = checked(STATE)
    with files.reading(path):
        state = json.loads(path.read_bytes())["state"]
    members = state.get("callbacks", {}) | state.get("transforms", {})
    try:
        timing = decode(state.get("timing", {}), fetch)
        names = [name for name in members if name.partition("#")[0] == "Activations"]
        activations = [decode(members[name], fetch) for name in names]
        arrays = decode((state.get("fit") or {}).get("arrays", {}), fetch)
    except (OSError, SafetensorError) as error:
        raise DamagedError(f"The tensors in {checkpoint.path} cannot be read: {error}.") from error
    return Measurements(
        {name: float(timing[name]) for name in ACTIVITIES if name in timing},
        [ActivationRecord.from_state(each) for each in activations],
        arrays=arrays,
    )
