"""Resume a run: match each `fit` call with a stored fit, and load that fit's last checkpoint."""

import logging
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from treadle.checkpoint.config import refused_changes
from treadle.checkpoint.files import DamagedError, PathLike
from treadle.checkpoint.format.checkpoint import Checkpoint
from treadle.checkpoint.launches import with_this_launch
from treadle.checkpoint.redaction import redact
from treadle.checkpoint.resume import changes
from treadle.checkpoint.resume.description import (
    describe_fit,
    describe_machine,
    describe_optimizer,
    differences,
)
from treadle.checkpoint.resume.saver import Saver, capture, watched_metric
from treadle.checkpoint.state import ranks, trainer_state
from treadle.checkpoint.state.attributes import Attributes
from treadle.checkpoint.state.callback_attributes import CallbackAttributes
from treadle.checkpoint.state.copying import at_rest
from treadle.checkpoint.state.tracking import StateTracker
from treadle.checkpoint.storage import retention
from treadle.checkpoint.storage.folder import RunFolder, already_holds_a_run, check_name
from treadle.checkpoint.storage.reader import RUN_FILE, history_at, read_description
from treadle.checkpoint.storage.run import Run
from treadle.checkpoint.weights import match_weights
from treadle.data.fingerprints import with_newer_keys
from treadle.distributed.dtensor import first_shard
from treadle.engine.checkpointer import Ending
from treadle.engine.fit import FitState
from treadle.engine.parts import Parts
from treadle.errors import RunError, TreadleWarning
from treadle.intervals import Interval
from treadle.paths import bare_urls
from treadle.version import __version__

log = logging.getLogger("treadle")


class RunCheckpointer(StateTracker):
    """A trainer's run. It holds the folder's lock only during a fit or a save.

    Fits are numbered in the order of the calls. One that has finished is skipped: its last
    checkpoint is loaded, and no update is made.

    Attributes:
        run: The settings.
        seed: That of the stored run, if there is one.
        unloaded: Whether the folder has checkpoints while the trainer has loaded nothing yet.
    """

    def __init__(self, run: Run | PathLike) -> None:
        self.run = run = run if isinstance(run, Run) else Run(run)
        self.seed: int | None = None
        self._began_with = __version__  # The release that made the run.
        self._config: dict[str, Any] | None = None  # That of the stored run.
        if not run.numbered:
            run.storage.refresh()
        if not run.numbered and (run.path / RUN_FILE).exists():
            if not run.resume:
                raise already_holds_a_run(run.location)
            stored = read_description(run.path)
            versions = stored.get("versions", {})
            self.seed, self._config = stored.get("seed"), stored.get("config")
            self._began_with = versions.get("first treadle", versions.get("treadle", __version__))
        self.unloaded = self.seed is not None and bool(
            retention.checkpoint_paths(run.path, run.storage)
        )
        every = run.save_every
        if callable(every):
            self.period = 1
        elif isinstance(every, Interval) and every.unit == "steps":
            self.period = int(every.amount)
        self._folder: RunFolder | None = None
        self._stored: dict[int, Checkpoint] = {}  # The last checkpoint of each earlier fit.
        self._settings: changes.Settings = {}  # Those of the latest fit.
        self._next_index = 0  # The number of the next fit.
        self._machine: dict[str, Any] = {}
        self._saver: Saver | None = None
        self._outcome: dict[str, Any] = {}  # How the latest fit ended, and why.
        self._unfinished = False  # The previous fit did not finish.
        self._approximate = False  # The previous fit was skipped without its own state.

    @contextmanager
    def open(self, fit: FitState) -> Iterator[None]:
        watched_metric(self.run, fit)  # Refuses an unknown name before anything is written.
        self._settings = fit.parts.group.broadcast(lambda: describe_fit(fit))
        threads = torch.get_num_threads()
        with self._writing(fit.parts) as folder:
            try:
                self._match_stored_fit(fit)
                self._match_machine(fit)
                yield
                reloaded = fit.reloaded and not fit.control.left
                if reloaded and (self._saver or self._checkpoint in folder.checkpoints()[-1:]):
                    # A callback restored the best weights, so the newest checkpoint gets those.
                    folder.record(fit.parts.history)
                    contents = capture(fit.parts, fit, {})
                    contents._replace(state=at_rest(contents.state)).save(folder)
            except Exception as error:
                reason = redact(f"{type(error).__name__}: {error}")
                self._outcome = {"ending": "crashed", "reason": reason}
                raise
            finally:
                saver, self._saver = self._saver, None
                if torch.get_num_threads() != threads:
                    torch.set_num_threads(threads)
                if saver is not None and saver.trained:
                    saver.flush()
                if saver is not None and (saver.trained or saver.saved):
                    folder.describe({"outcome": self._outcome})
                if saver is not None and saver.saved:
                    self._next_index = self._index + 1
                folder.discard_if_empty()

    def resume(self, fit: FitState) -> bool:
        super().resume(fit)
        folder, checkpoint = cast(RunFolder, self._folder), self._checkpoint
        callbacks = CallbackAttributes(fit.parts)
        if checkpoint is not None:
            self._load(fit, checkpoint, callbacks)
        elif self._skipping:
            self._load_later_fit(fit.parts)
        if checkpoint is not None or self._skipping:
            self._next_index = self._index + 1
        self.unloaded = False
        if self._skipping:
            if fit.parts.group.rank == 0:
                said = "treadle: fit %d has already ended in %s, so it is skipped"
                log.warning(said, self._index + 1, self.run.location)
            return False

        description = self._description(fit.parts) | {"outcome": None}
        self._outcome = {"ending": "interrupted", "reason": None}
        stored = folder.description()
        description["launches"] = fit.parts.group.broadcast(
            lambda: with_this_launch(stored.get("launches", []), self.run.secrets)
        )
        if fit.parts.group.broadcast(lambda: stored | description != stored):
            folder.describe(description)
        fit_info = {
            "fit": self._index,
            "first": [fit.plan.first_step, fit.plan.first_epoch],
            "settings": self._settings,
            "named_metrics": _named(fit.parts.metrics),
            "machine": describe_machine(fit.parts),
        }
        self._saver = Saver(self.run, folder, fit, fit_info, callbacks)
        if self._unfinished and fit.parts.status.step:  # So that a resume does not go on with it.
            self._saver.maybe_save(force=True)
        self._unfinished = True
        return True

    def maybe_save(self) -> None:
        if self._saver is not None:
            self._saver.maybe_save()

    def finish(self, fit: FitState, ending: Ending) -> None:
        fit.reloaded = False
        self._outcome = {"ending": ending, "reason": fit.parts.status.stop_reason}
        if self._saver is not None:
            self._saver.end(ending)
        self._unfinished = self._unfinished and ending != "finished"

    @property
    def in_fit(self) -> bool:
        """Return whether a fit is in progress."""
        return self._folder is not None and self._folder.is_open

    def flush(self) -> None:
        """Wait until every checkpoint that is buffered or being written can be read."""
        if self._saver is not None and self._folder is not None:
            self._saver.flush()
            self._folder.flush()

    def save(self, parts: Parts, name: str) -> None:
        """Write a named checkpoint: now, or during a fit as soon as the update is over."""
        check_name(name)
        if self._saver is not None and not self._saver.ended:
            self._saver.request(name)
            return
        with self._writing(parts) as folder:
            # If stored fits lie ahead, the script wrote this checkpoint before it was restarted.
            if self._next_index > max(self._stored, default=-1):
                folder.record(parts.history)
                capture(parts, None, {}).save(folder, name)

    def record_test(self, parts: Parts, at: object, results: dict[str, Any]) -> None:
        """Add a test's scores to the run's description, unless it has them from before a resume."""
        entry = {
            "step": parts.status.step,
            "at": None if at is None else _label(at),
            "results": {k: v for k, v in results.items() if k.split("/")[-1] != "losses"},
        }
        with self._writing(parts) as folder:
            tests = folder.description().get("tests", [])
            if repr(entry) not in map(repr, tests):  # NaN equals nothing.
                folder.describe({"tests": [*tests, entry]})

    @contextmanager
    def _writing(self, parts: Parts) -> Iterator[RunFolder]:
        """Hold the folder's lock, unless the fit in progress does."""
        if self._folder is not None and self._folder.is_open:
            yield self._folder
            return
        if self._folder is None:
            folder = RunFolder(self.run, self._description(parts), parts.group)
        else:
            folder = self._folder
            folder.open()
        with folder:
            if self._folder is None:
                self._stored = _stored_fits(folder)
                self._folder = folder
            yield folder

    def _description(self, parts: Parts) -> dict[str, Any]:
        sizes = [p.numel() for p in parts.model.parameters() if not torch.nn.parameter.is_lazy(p)]
        versions = {
            "treadle": __version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
        }
        if self._began_with != __version__:
            versions["first treadle"] = self._began_with
        model = {"class": type(parts.model).__name__, "parameters": sum(sizes)}
        return {
            "seed": parts.seed,
            "versions": versions,
            "model": model,
            "settings": self._settings,
            "config": self.run.config,
        }

    def _match_stored_fit(self, fit: FitState) -> None:
        """Find the stored fit that this call repeats, and raise if their settings differ."""
        last, found = max(self._stored, default=-1), self._settings
        self._index = self._last_attempt(last)
        self._checkpoint = checkpoint = self._stored.get(self._index)
        self._skipping = self._index < last
        if checkpoint is None:
            return

        info = checkpoint.info
        stored = with_newer_keys(info["settings"], found)
        if info["machine"]["torch"] != torch.__version__:
            stored = changes.across_versions(stored, found)
        own = set(fit.parts.modes.task.parameters().values())
        if own and stored["optimizer"] == describe_optimizer(fit.parts.optimizer, own):
            stored = stored | {"optimizer": found["optimizer"]}  # The loss's parameters now train.
        self._changed = changes.changed(stored, found)
        if self._approximate:  # These follow from a state that was not there to load.
            self._changed -= {"lr", "frozen"}
        longer = changes.is_longer(info["settings"], found)
        why = ""
        if self._skipping:
            why = "Later fits have built on this one, so its length is fixed. "
        elif fit.schedulers.needs_length:
            why = "Its schedule depends on the length, so the earlier updates would not match. "
        elif any(getattr(each, "needs_length", False) for each in fit.parts.events.transforms):
            why = "An average starts at a fraction of the length, which would be another step. "
        refused = self._changed - self.run.allow
        if longer and not why:
            refused -= changes.LENGTHS
        if "optimizer" in refused and self._began_with.startswith("0.1."):
            refused.remove("optimizer")  # Its defaults have changed since.
            changed = "; ".join(differences(stored["optimizer"], found["optimizer"], "optimizer"))
            _warn(f"The run is from treadle 0.1, and resumes with today's settings: {changed}.")
        if set(stored["metrics"]) <= set(found["metrics"]):
            refused.discard("metrics")
        if self._config is not None:
            edits = refused_changes(self._config, self.run.config or {}, self.run.allow)
            stored = stored | {name: old for name, (old, _) in edits.items()}
            found = found | {name: new for name, (_, new) in edits.items()}
            refused |= edits.keys()
        if refused:
            raise changes.refusal(self.run.location, stored, found, refused, why)
        reopened = self._changed & changes.LENGTHS or "stop" in self.run.allow
        self._skipping |= info["ending"] == "finished" and not reopened
        self._machine = self._machine or info["machine"]
        fit.plan = replace(fit.plan, first_step=info["first"][0], first_epoch=info["first"][1])

    def _last_attempt(self, last: int) -> int:
        """Return this call's number. An interrupted notebook cell and its rerun count as one."""
        numbers = [self._next_index]
        while (
            numbers[-1] < last
            and {numbers[-1], numbers[-1] + 1} <= self._stored.keys()
            and self._stored[numbers[-1]].info["ending"] in (None, "interrupted")
        ):
            numbers.append(numbers[-1] + 1)
        for number in reversed(numbers[1:]):
            if not changes.changed(self._stored[number].info["settings"], self._settings):
                return number
        return self._next_index

    def _match_machine(self, fit: FitState) -> None:
        if self._skipping or not self._machine:
            return
        threads = self._machine["threads"]
        same = self._machine.get("processes") == describe_machine(fit.parts).get("processes")
        reusable = same and threads <= (os.cpu_count() or 1) and "machine" not in self.run.allow
        if reusable and threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        other = list(differences(self._machine, describe_machine(fit.parts), "machine"))
        if other and "machine" not in self.run.allow:
            _warn(
                f"The run goes on, but not bit for bit as an unbroken one would: "
                f"{'; '.join(other)}. Run(allow='machine') accepts this."
            )

    def _load(self, fit: FitState, checkpoint: Checkpoint, callbacks: CallbackAttributes) -> None:
        try:
            state = checkpoint.state(first_shard(fit.parts.model))
        except DamagedError as error:
            if self._index == max(self._stored):  # It was intact a moment ago.
                raise
            _warn(f"Skipped the checkpoint {checkpoint.path.name}: {error}")
            self._load_later_fit(fit.parts)
            return
        state["history"] = history_at(self.run.path, checkpoint).state_dict()
        if "stop" in self.run.allow and not self._skipping:
            state["status"]["stop_reason"] = None
        ranks.select_own(fit.parts, state)
        changes.adapt(state, checkpoint.info["settings"], self._settings, self._changed, fit)
        keep_edits = None if self._approximate else "attributes" in self.run.allow
        callbacks.resume(state.get("callback_attributes", {}), keep_edits)
        if "attributes" in state:
            keep_edits = None if self._approximate else keep_edits or "model" in self._changed
            state["attributes"] = Attributes(fit.parts).to_resume(state["attributes"], keep_edits)
        trainer_state.restore(fit.parts, fit, state, adopt=True)
        self._approximate = False

    def _load_later_fit(self, parts: Parts) -> None:
        """For a fit whose last checkpoint is gone, load the nearest later one."""
        if self._approximate:
            return
        self._approximate = True
        number = min(number for number in self._stored if number > self._index)
        checkpoint = self._stored[number]
        _warn(
            f"The run has no checkpoint from the end of fit {self._index + 1}. Until fit "
            f"{number + 1}, code between fits sees that fit's weights, counters and history."
        )
        try:
            weights, _ = match_weights(parts.model, checkpoint, strict=False)
            trainer_state.restore(parts, None, {"model": parts.model.state_dict() | weights})
            parts.status.load_state_dict(checkpoint.state(first_shard(parts.model))["status"])
            parts.history.load_state_dict(history_at(self.run.path, checkpoint).state_dict())
        except RunError as error:  # The fit that resumes has all that it needs without this.
            _warn(str(error))


def _stored_fits(folder: RunFolder) -> dict[int, Checkpoint]:
    """Return the last checkpoint of each stored fit. That of the latest is intact."""
    newest = folder.newest()
    fits = [checkpoint for checkpoint in folder.checkpoints() if "fit" in checkpoint.info]
    if fits and newest is not None and fits[-1].path != newest.path:
        whole = retention.first_intact([each.path for each in reversed(fits)], newest.storage)
        while fits[-1].path != whole.path:
            fits.pop()
    return retention.last_of_fits(fits)


def _label(at: Any) -> str:
    """Return the name under which a test's weights are recorded."""
    if isinstance(at, Checkpoint):
        return at.storage.locate(at.path)
    return bare_urls(str(getattr(at, "location", at)))


def _named(metrics: Any) -> list[str]:
    """List the metrics that were given by name, which a rebuilt trainer can have again."""
    listed = metrics if isinstance(metrics, list | tuple) else [metrics]
    return [metric for metric in listed if isinstance(metric, str)]


def _warn(message: str) -> None:
    warnings.warn(message, TreadleWarning, stacklevel=2)
