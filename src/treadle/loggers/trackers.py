"""The base class of loggers for experiment trackers, which cannot delete what they were sent."""

import json
import secrets
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, TypedDict

from treadle.checkpoint.files import replacing
from treadle.loggers.entries import Entry
from treadle.loggers.logger import Logger
from treadle.protocols import TrainerView

WEIGHTS = "trainer/weights"


class Mark(TypedDict):
    """How far a tracker's run has been written: the last step, and the names sent at it."""

    id: str
    step: int
    names: list[str]


class TrackerLogger(Logger, ABC):
    """Keeps one tracker's run over all fits and resumes, and sends it nothing twice."""

    mark_file: str

    def __init__(self, weights: bool, interval: int, log_every: int | None) -> None:
        super().__init__(interval, log_every=log_every)
        self.weights = weights
        self._folder: Path | None = None
        self._met = False
        self._found = self._mark = _new_mark()

    @abstractmethod
    def upload_weights(self, file: Path) -> None:
        """Send a file, which is deleted afterwards."""

    @abstractmethod
    def close(self) -> None:
        """End the tracker's run. Anything logged later reopens it."""

    @property
    def id(self) -> str:
        """The id of the tracker's run. A resumed run's is known once the fit has begun."""
        return self._mark["id"]

    def open(self, trainer: TrainerView) -> None:
        if self._met:  # Another trainer's run is another run.
            self._begin(_new_mark())
        self._met = True
        self._folder = folder = trainer.run_folder and trainer.run_folder.absolute()
        # Unlike a checkpoint, this file knows what was sent just before a crash.
        if (
            folder
            and (folder / self.mark_file).exists()
            and (trainer.resumed or trainer.state.step)
        ):
            self._begin(json.loads((folder / self.mark_file).read_text()))
        elif folder and self._mark["step"]:  # A new run, which starts from another's checkpoint.
            self._found = self._mark = _new_mark()

    def holds(self, step: int, name: str) -> bool:
        found = self._found
        return step < found["step"] or (step == found["step"] and name in found["names"])

    def rewind(self, step: int) -> None:
        # It cannot delete. A resume repeats what it has, but after `reset` the values differ.
        if self._mark["step"] > max(step, self._found["step"]):
            self._begin(_new_mark())

    def after_fit(self, trainer: TrainerView) -> None:
        super().after_fit(trainer)
        step, failed = trainer.state.step, trainer.state.error is not None or self._failures
        with self.guarded("upload the weights"):
            if self.weights and not failed and not self.holds(step, WEIGHTS):
                with tempfile.TemporaryDirectory() as scratch:
                    self.upload_weights(trainer.save(Path(scratch) / "weights.safetensors"))
                self._advance([Entry(step, WEIGHTS, "")])

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"mark": self._mark}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        # The mark's file may be missing where a run has been copied to another machine.
        unmarked = self._trainer is not None and self._trainer.resumed and not self._mark["names"]
        if unmarked or not self._met:
            self._begin(state["mark"])

    def _begin(self, mark: Mark) -> None:
        if mark["id"] != self.id:
            self.close()
        self._found = self._mark = mark

    def _advance(self, entries: list[Entry]) -> None:
        mark, step = self._mark, entries[-1].step
        if step < mark["step"]:
            return
        names = {entry.name for entry in entries if entry.step == step}
        names.update(mark["names"] if step == mark["step"] else ())
        self._mark = Mark(id=self.id, step=step, names=sorted(names))
        if self._folder is not None:
            with replacing(self._folder / self.mark_file) as partial:
                partial.write_text(json.dumps(self._mark))


def _new_mark() -> Mark:
    return Mark(id=secrets.token_hex(6), step=0, names=[])
