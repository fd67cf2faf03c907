"""Decide when a fit's checkpoints and history are due, and write them."""

import logging
import math
import time
from bisect import insort
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.nn.parameter import is_lazy

from treadle.checkpoint.format.codec import encode
from treadle.checkpoint.state import ranks, trainer_state
from treadle.checkpoint.state.attributes import Attributes
from treadle.checkpoint.state.callback_attributes import CallbackAttributes
from treadle.checkpoint.state.copying import StateDict, copied, evaluation_state, frozen_keys, size
from treadle.checkpoint.storage import retention
from treadle.checkpoint.storage.folder import RunFolder
from treadle.checkpoint.storage.run import Run
from treadle.distributed.dtensor import local
from treadle.engine.checkpointer import Ending
from treadle.engine.fit import FitState
from treadle.engine.parts import Parts
from treadle.errors import NonFiniteError
from treadle.intervals import Interval
from treadle.optim import Improvement

HISTORY_SECONDS = 1.0
# By default, the least time between saves: at a row of the history, and between two rows.
ROW_SECONDS = 2.0
STEP_SECONDS = 30.0
# Saves that go by the clock are this many times further apart than one of them takes.
SPACING = 100
# A best checkpoint up to this size waits in memory, as a better one may soon replace it.
HELD_BYTES = 2**26
STORED_PARTS = tuple(name for name in trainer_state.PARTS if name != "history")
log = logging.getLogger("treadle")


class Contents(NamedTuple):
    """One checkpoint, as the arguments of `RunFolder.save`."""

    weights: StateDict
    state: StateDict
    info: dict[str, Any]
    frozen: list[str]

    def save(self, folder: RunFolder, name: str | None = None) -> None:
        """Add it to a run."""
        folder.save(self.weights, self.state, self.info, name, self.frozen)


def capture(parts: Parts, fit: FitState | None, fit_info: dict[str, Any], **more: Any) -> Contents:
    """Return what a checkpoint of the present state holds, with live tensors and `more` parts."""
    status, history = parts.status, parts.history
    info = {
        "step": status.step,
        "epoch": status.epoch,
        "metrics": dict(status.metrics),
        "extent": [history.step_count, len(history.rows), history.best_step],
    }
    state = _stored_state(parts, fit) | more
    weights, state = ranks.gather(parts, evaluation_state(parts), state)
    return Contents(weights, state, info | fit_info, frozen_keys(parts))


def _stored_state(parts: Parts, fit: FitState | None) -> StateDict:
    state = trainer_state.collect(parts, fit, STORED_PARTS)
    Attributes(parts).warn_of_lost(state["attributes"])
    return state


class Saver:
    """Writes the history and the checkpoints of one fit.

    Args:
        fit_info: What each checkpoint's `info` says of this fit.

    Attributes:
        saved: Whether a checkpoint was written.
        ended: Whether the fit's last checkpoint has been written.
    """

    def __init__(
        self, run: Run, folder: RunFolder, fit: FitState, fit_info: dict[str, Any],
        callbacks: CallbackAttributes,
    ) -> None:  # fmt: skip
        self._callbacks = callbacks
        self._group, self._names = fit.parts.group, fit.control.checkpoint_names
        self.saved = self.ended = False
        self._run, self._folder, self._fit, self._fit_info = run, folder, fit, fit_info
        self._world_size = self._group.world_size
        self._parts = parts = fit.parts
        self._monitor = watched_metric(run, fit)
        self._best = self._stored_scores()
        self._held: list[Contents] = []
        self._first_step = parts.status.step
        self._seen = parts.status.step, parts.status.epoch, len(parts.history.rows)
        self._saved_at = self._recorded_at = fit.control.now()
        self._stall = 0.0
        self._size = 0
        self._checked = False
        self._nan_at_start = _nan_parameters(parts)  # As an unused, uninitialised one may be.

    @property
    def trained(self) -> bool:
        """Return whether any update was made since this began."""
        return self._parts.status.step != self._first_step

    def maybe_save(self, ending: Ending | None = None, *, force: bool = False) -> None:
        """Write whatever is due. The loop must be between two updates."""
        parts, now = self._parts, self._fit.control.now()
        before = self._seen
        self._seen = parts.status.step, parts.status.epoch, len(parts.history.rows)
        new_row = self._seen[2] > before[2]
        # Only now does all state exist.
        if not self._checked and self.trained:
            self._checked = True
            encode(_stored_state(parts, self._fit), lambda tensor, place: None)
            self._callbacks.state_dict()

        score = self._score() if new_row else {}
        if force or ending or self._names or self._is_due(before, now, new_row):
            self._refuse_nan()
            contents = self._capture(score | {"ending": ending})
            names, self._names[:] = self._names[:], []
            self._write(contents, names)
        elif score:
            self._hold(self._capture(score | {"ending": None}))
        if self._held and self._has_waited(now, ROW_SECONDS):
            self._write()
        elif now - self._recorded_at >= HISTORY_SECONDS:
            self._record()

    def request(self, name: str) -> None:
        """Write a named checkpoint as soon as the present update is over."""
        self._names.append(name)

    def end(self, ending: Ending) -> None:
        """Write the fit's last checkpoint."""
        if self.trained or ending == "finished":
            self.maybe_save(ending)
        self.ended = True
        # Whichever rank exits first may have the others killed.
        if self._group.world_size > 1 or ending == "interrupted":
            self._folder.flush()
        if self.trained and ending == "interrupted":
            log.warning("treadle: saved step %d in %s", self._parts.status.step, self._run.location)

    def flush(self) -> None:
        """Write the history and any best checkpoint that is waiting. It is safe at any point."""
        if self._group.world_size < self._world_size:
            # A callback on rank 0 alone asks. The other ranks' savers must stay like this one.
            self._folder.record(self._parts.history)
            for contents in self._held:
                self._save_once(contents)
            return
        self._record()
        while self._held:
            self._save_once(self._held.pop(0))
            self.saved = True

    def _capture(self, info: dict[str, Any]) -> Contents:
        info, attributes = self._fit_info | info, self._callbacks.state_dict()
        return capture(self._parts, self._fit, info, callback_attributes=attributes)

    def _refuse_nan(self) -> None:
        """An update's own check comes before the optimizer, and no resume could get past a NaN."""
        if names := sorted(_nan_parameters(self._parts) - self._nan_at_start):
            step = self._parts.status.step
            error = NonFiniteError(
                f"The parameter {names[0]!r} holds NaN after step {step}, so no checkpoint is "
                "written, and the earlier ones stay. The gradients were finite: look at the "
                "optimizer, and at any transform or callback that changes the weights."
            )
            error.step, error.name = step, names[0]
            raise error

    def _save_once(self, contents: Contents) -> None:
        if self._group.broadcast(lambda: bool(contents.state)):
            contents.save(self._folder)
            contents.state.clear()

    def _is_due(self, before: tuple[int, int, int], now: float, new_row: bool) -> bool:
        every = self._run.save_every
        if before == self._seen:
            return False
        if every is None:
            return self._has_waited(now, ROW_SECONDS if new_row else STEP_SECONDS)
        if not isinstance(every, Interval):
            self._fit.disturb()
            return self._group.broadcast(lambda: bool(every(self._parts.status.view())))
        if every.unit == "seconds":
            return now - self._saved_at >= every.amount
        counter = 0 if every.unit == "steps" else 1
        return self._seen[counter] // every.amount > before[counter] // every.amount

    def _has_waited(self, now: float, least: float) -> bool:
        waited = now - self._saved_at >= max(least, SPACING * self._stall)
        return waited and not self._folder.saving

    def _stored_scores(self) -> list[float]:
        """List the best scores in the folder, signed so that the lowest is the best."""
        if self._monitor is None:
            return []
        wanted = self._monitor.name, self._monitor.direction
        scores = [
            _signed(checkpoint.info)
            for ranking in retention.rankings(self._folder.checkpoints())
            for checkpoint in ranking
            if (checkpoint.info.get("monitor"), checkpoint.info["mode"]) == wanted
        ]
        return scores[: self._run.best]

    def _score(self) -> dict[str, Any]:
        """Return the new row's score, if it is among the best."""
        if (monitor := self._monitor) is None:
            return {}
        value = float(self._parts.history.rows[-1].get(monitor.name, math.nan))
        score = {"score": value, "mode": monitor.direction, "monitor": monitor.name}
        full = len(self._best) == self._run.best
        if math.isnan(value) or (full and _signed(score) >= self._best[-1]):
            return {}
        insort(self._best, _signed(score))
        if full:
            beaten = self._best.pop()
            # Of equal scores, the newest goes.
            for index in reversed(range(len(self._held))):
                if _signed(self._held[index].info) == beaten:
                    del self._held[index]
                    break
        return score

    def _hold(self, contents: Contents) -> None:
        if not self._size:
            held = [contents.state["model"], contents.state["optimizer"]]
            self._size = self._group.broadcast(lambda: size(held))
        # Rank 0 must be able to write it alone, after an error or for a callback.
        if self._size > HELD_BYTES or not self._parts.strategy.whole_model:
            self._write(contents)
            return
        state = copied(contents.state | {"evaluation": contents.weights})
        self._held.append(contents._replace(weights=state.pop("evaluation"), state=state))

    def _write(self, contents: Contents | None = None, names: Sequence[str | None] = ()) -> None:
        started = self._group.broadcast(time.monotonic)
        self.flush()
        if contents is not None:
            for name in names or [None]:
                contents.save(self._folder, name)
                contents.info.pop("score", None)  # One state takes one place among the best.
        self.saved = True
        self._saved_at = self._group.broadcast(time.monotonic)
        self._stall = self._saved_at - started
        if any(self._group.all_gather(bool(self._parts.events.listeners["after_checkpoint"]))):
            self._folder.flush()  # They may want to read it.
            self._parts.events.emit("after_checkpoint")
            self._fit.control.sync_due = True

    def _record(self) -> None:
        self._folder.record(self._parts.history)
        self._recorded_at = self._fit.control.now()


def watched_metric(run: Run, fit: FitState) -> Improvement | None:
    """Return what ranks checkpoints: the run's monitor, or else the first set's loss, if any."""
    if not run.best:
        return None
    if run.monitor is None:  # Unchecked, since a validation may have no loss.
        loss = fit.validation.main_loss
        return None if loss is None else Improvement(loss, run.mode or "min")
    monitor = Improvement(run.monitor, run.mode)
    monitor.check(fit.plan.monitors)
    return monitor


def _nan_parameters(parts: Parts) -> set[str]:
    trained = ((n, p) for n, p in parts.model.named_parameters() if p.requires_grad)
    names = {name for name, p in trained if not is_lazy(p) and local(p).isnan().any()}
    return names if parts.strategy.whole_model else names.union(*parts.group.all_gather(names))


def _signed(info: dict[str, Any]) -> float:
    return info["score"] if info["mode"] == "min" else -info["score"]
