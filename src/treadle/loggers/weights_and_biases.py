"""Log to Weights & Biases."""

import io
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from treadle.errors import SettingError
from treadle.extras import require
from treadle.loggers.entries import Entry, Picture
from treadle.loggers.trackers import TrackerLogger
from treadle.metrics.histograms import PooledHistogram

# wandb's own step only rises, and so would refuse a test's scores after a resume.
STEP = "trainer/step"
# wandb lets a process open an id once, and each fit of one run may bring a logger of its own.
_RUNS: dict[str, Any] = {}


class WandbLogger(TrackerLogger):
    """Send scalars, histograms, images, text, the settings and the final weights to W&B.

    All fits of a trainer are one W&B run, which ends with the process or with `close()`. A resumed
    run keeps its id.

    Args:
        project, name, notes: As in `wandb.init`.
        config: Your own settings. The fit's go beside them, under `treadle`.
        weights: Whether each fit ends by uploading the weights as an artifact.
        interval, log_every: As for `td.Logger`.
        **options: More arguments of `wandb.init`, such as `mode="offline"`, `entity` or `tags`.

    Charts go by `trainer/step`. The artifact `weights-<id>` has the evaluation weights of a fit
    that ended without an error. The id and the last step sent are kept in `wandb.json` in the run
    folder. Without a run folder, `trainer.load` keeps the id, but steps after that checkpoint are
    sent again. wandb itself also sends console output, system details and error reports, unless its
    settings say otherwise.

    >>> import torch, treadle as td
    >>> logger = td.WandbLogger("digits", config={"width": 256}, mode="offline")
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), callbacks=[logger])
    """

    mark_file = "wandb.json"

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
        super().__init__(weights, interval, log_every)
        if taken := sorted(options.keys() & {"id", "resume", "resume_from", "reinit"}):
            raise SettingError(
                f"WandbLogger sets {taken} itself. To continue a W&B run, resume the training: "
                "td.Run(folder, resume=True)."
            )
        self._options = {"project": project, "name": name, "notes": notes, "config": config}
        self._options |= options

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

    def upload_weights(self, file: Path) -> None:
        self.run.log_artifact(file, name=f"weights-{self.id}", type="model")  # Copies it.


def _converted(value: float | str | PooledHistogram | Picture) -> Any:
    import wandb

    if isinstance(value, PooledHistogram):
        return wandb.Histogram(np_histogram=(value.counts, value.edges))
    if isinstance(value, Picture):
        from PIL import Image

        return wandb.Image(Image.open(io.BytesIO(value.png)))
    return value
