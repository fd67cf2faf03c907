"""Log to Weights & Biases."""

import io
import json
import secrets
import tempfile
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any, TypedDict

from treadle.checkpoint.files import replacing
from treadle.errors import SettingError
from treadle.extras import require
from treadle.loggers.entries import Entry, Picture
from treadle.loggers.logger import Logger
from treadle.metrics.histograms import PooledHistogram
from treadle.protocols import TrainerView

MARK_FILE = "wandb.json"
# wandb's own step only rises, and so would refuse a test's scores after a resume.
STEP = "trainer/step"
WEIGHTS = "trainer/weights"
# wandb lets a process open an id once, and each fit of one run may bring a logger of its own.
_RUNS: dict[str, Any] = {}


class Mark(TypedDict):
    """How far a W&B run has been written: the last step, and the names sent at it."""

    id: str
    step: int
    names: list[str]


class WandbLogger(Logger):
    """Send scalars, histograms, figures, text, the settings and the final weights to W&B.

    All fits of a trainer are one W&B run, which ends with the process or with `close()`. A resumed
    run keeps its id.

    Args:
        project, name, notes: As in `wandb.init`.
        config: Your own settings. The fit's go beside them, under `treadle`.
        weights: Whether each fit ends by uploading the weights as an artifact.
        interval, log_every: As for `td.Logger`.
        **options: More arguments of `wandb.init`, such as `mode="offline"`, `entity` or `tags`.

    >>> import torch, treadle as td
    >>> logger = td.WandbLogger("digits", config={"width": 256}, mode="offline")
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), callbacks=[logger])
    """

    def __init__(
        self,
        project: str | None = None,
        *,
        name: str | None = None,
        notes: str | None = None,
        config: Mapping[str, Any] | None = None,
        weights: bool = True,
        interval: int = 50,
        log_every: int | None = None,
        **options: Any,
    ) -> None:
        require("wandb", "WandbLogger")
        super().__init__(interval, log_every=log_every)
        if taken := sorted(options.keys() & {"id", "resume", "resume_from", "reinit"}):
            raise SettingError(
                f"WandbLogger sets {taken} itself. To continue a W&B run, resume the training: "
                "td.Run(folder, resume=True)."
            )
        self.weights = weights
        self._options = {"project": project, "name": name, "notes": notes, "config": config}
        self._options |= options
        self._folder: Path | None = None
        self._met = False
        self._found = self._mark = _new_mark()

    @property
    def id(self) -> str:
        """The id of the W&B run. A resumed run's is known once the fit has begun."""
        return self._mark["id"]

    @property
    def run(self) -> Any:
        """The `wandb.Run`, which is started on first use."""
        if self.id not in _RUNS:
            import wandb

            options: dict[str, Any] = {"dir": self._folder} | self._options
            run = wandb.init(id=self.id, resume="allow", reinit="create_new", **options)
            run.define_metric("*", step_metric=STEP)
            _RUNS[self.id] = run
        return _RUNS[self.id]

    def close(self) -> None:
        """Finish the W&B run, and wait for its uploads. Anything logged later reopens it."""
        if self.id in _RUNS:
            with self.guarded("finish its run"):
                _RUNS.pop(self.id).finish()

    def open(self, trainer: TrainerView) -> None:
        if self._met:  # Another trainer's run is another run.
            self._begin(_new_mark())
        self._met = True
        self._folder = folder = trainer.run_folder and trainer.run_folder.absolute()
        # Unlike a checkpoint, this file knows what was sent just before a crash.
        if folder and (folder / MARK_FILE).exists() and (trainer.resumed or trainer.state.step):
            self._begin(json.loads((folder / MARK_FILE).read_text()))
        elif folder and self._mark["step"]:  # A new run, which starts from another's checkpoint.
            self._found = self._mark = _new_mark()

    def holds(self, step: int, name: str) -> bool:
        found = self._found
        return step < found["step"] or (step == found["step"] and name in found["names"])

    def rewind(self, step: int) -> None:
        # W&B cannot delete. A resume repeats what it has, but after `reset` the values differ.
        if self._mark["step"] > max(step, self._found["step"]):
            self._begin(_new_mark())

    def write(self, entries: list[Entry]) -> None:
        run = self.run
        self._advance(entries)
        for step, group in groupby(entries, lambda entry: entry.step):
            row = {}
            for _, name, value in group:
                if isinstance(value, dict):
                    run.config.update({"treadle": value}, allow_val_change=True)
                elif not isinstance(value, PooledHistogram) or value.count:
                    row[name] = _converted(value)
            if row:
                run.log(row | {STEP: step})

    def after_fit(self, trainer: TrainerView) -> None:
        super().after_fit(trainer)
        step, failed = trainer.state.step, trainer.state.error is not None or self._failures
        if self.weights and not failed and not self.holds(step, WEIGHTS):
            with self.guarded("upload the weights"), tempfile.TemporaryDirectory() as scratch:
                file = trainer.save(Path(scratch) / "weights.safetensors")
                self.run.log_artifact(file, name=f"weights-{self.id}", type="model")  # Copies it.
                self._advance([Entry(step, WEIGHTS, "")])

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"mark": self._mark}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if not self._met:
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
            with replacing(self._folder / MARK_FILE) as partial:
                partial.write_text(json.dumps(self._mark))


def _new_mark() -> Mark:
    return Mark(id=secrets.token_hex(6), step=0, names=[])


def _converted(value: float | str | PooledHistogram | Picture) -> Any:
    import wandb

    if isinstance(value, PooledHistogram):
        return wandb.Histogram(np_histogram=(value.counts, value.edges))
    if isinstance(value, Picture):
        from PIL import Image

        return wandb.Image(Image.open(io.BytesIO(value.png)))
    return value
