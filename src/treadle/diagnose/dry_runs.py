"""`Trainer.debug_run` and `Trainer.profile`: short fits that are undone afterwards."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from treadle.callbacks.checks import checked_callbacks
from treadle.checkpoint.files import PathLike, as_path
from treadle.data import Source
from treadle.data.counting import CollatedBatch
from treadle.diagnose.trial import Subject, is_logger, scratch
from treadle.engine.parts import Parts
from treadle.engine.timing import ACTIVITIES
from treadle.engine.validation_sets import ValidationSet, validation_sets
from treadle.optim import checks
from treadle.protocols import Callback, TrainerView


@dataclass(frozen=True, repr=False)
class Profile:
    """Where the time of a fit went. It prints as a table.

    Attributes:
        seconds: By `"data"`, `"step"`, `"evaluation"` and `"callbacks"`.
        steps: The updates made.
        tier: What `explain()` said of the fit.
        startup: The seconds spent once, on compiling and up to the end of the first update.

    >>> Profile({"data": 3.0, "step": 1.0}, 100, "eager: compile=False", 0.5)
    data           3.000 s   75%    30.303 ms a step
    step           1.000 s   25%    10.101 ms a step
    100 steps; 0.500 s of startup, with the first of them; eager: compile=False
    """

    seconds: dict[str, float]
    steps: int
    tier: str
    startup: float = 0.0

    @property
    def shares(self) -> dict[str, float]:
        """Each part's share of the whole."""
        total = sum(self.seconds.values()) or 1.0
        return {name: seconds / total for name, seconds in self.seconds.items()}

    def __repr__(self) -> str:
        lines = [
            f"{name:<10}{seconds:>10.3f} s{self.shares[name]:>6.0%}"
            f"{1000 * seconds / max(self.steps - 1, 1):>10.3f} ms a step"
            for name, seconds in self.seconds.items()
        ]
        startup = f"{self.startup:.3f} s of startup, with the first of them"
        return "\n".join([*lines, f"{self.steps:,} steps; {startup}; {self.tier}"])


def profile(
    trainer: Subject, parts: Parts, train: Any, valid: Any, trace: PathLike | None, arguments: Any
) -> Profile:
    """Time a fit in a trial, in the tier that the trainer would use."""
    runners, first, before = parts.runners, parts.status.step, parts.timing.state_dict()
    with scratch(trainer, parts, "profile", _all_data(train, valid), callbacks=True):
        parts.runners = replace(runners)
        with ExitStack() as tracing:
            if trace is not None:
                path = as_path(trace, "trace")
                path.parent.mkdir(parents=True, exist_ok=True)
                tracing.enter_context(
                    torch.profiler.profile(
                        on_trace_ready=lambda done: done.export_chrome_trace(str(path))
                    )
                )
            trainer.fit(train, valid, **_without_loggers(arguments))
        after = parts.timing.state_dict()
        seconds: dict[str, float] = {name: after[name] - before[name] for name in ACTIVITIES}
        startup = seconds.pop("startup")
        return Profile(seconds, parts.status.step - first, trainer.explain(), startup)


def debug_run(
    trainer: Subject, parts: Parts, train: Any, valid: Any, batches: int, arguments: Any
) -> dict[str, float]:
    """Begin a fit in a trial, cut it short, and save and load what it made."""
    batches = checks.count("batches", batches, low=1)
    with (
        scratch(trainer, parts, "debug_run", _all_data(train, valid), callbacks=True),
        tempfile.TemporaryDirectory() as folder,
    ):
        if valid is not None:
            size = arguments.get("batch_size", "auto")
            like = parts.open(train, "train", size)
            cut = {}
            for name, each in validation_sets(valid, train).items():
                source = parts.open(each.data, "valid", each.size(size), like=like)
                cut[name] = ValidationSet(_FirstBatches(source, batches), metrics=each.metrics)
            valid = cut.get("", cut)
        # The fit keeps its planned length, so that schedules are checked as they will be used.
        trainer.fit(train, valid, **_without_loggers(arguments, _StopAfter(batches)))
        # The state also holds the scores of earlier fits and evaluations.
        row = next(reversed(parts.history.rows), {})
        results = {name: value for name, value in parts.status.metrics.items() if name in row}
        trainer.load(trainer.save(Path(folder, "checkpoint")))
    return results


def _all_data(train: Any, valid: Any) -> dict[str, Any]:
    sets = validation_sets(valid, train).items()
    return {"train": train} | {f"valid[{k!r}]" if k else "valid": each.data for k, each in sets}


def _without_loggers(arguments: dict[str, Any], *more: Callback) -> dict[str, Any]:
    """Return the arguments of a fit with no loggers and, by default, no progress bar."""
    given = checked_callbacks(arguments.get("callbacks", ()))
    kept = [item for item in given if not is_logger(item)]
    return {"progress": False} | arguments | {"callbacks": [*kept, *more]}


class _StopAfter(Callback):
    def __init__(self, steps: int) -> None:
        self._steps = steps

    def after_step(self, trainer: TrainerView) -> None:
        if trainer.state.step - trainer.plan.first_step >= self._steps:
            trainer.stop("the debug run is over")


@dataclass
class _FirstBatches:
    source: Source
    count: int

    def __iter__(self) -> Iterator[Any]:
        with closing(self.source.once()) as batches:
            for batch in islice(batches, self.count):
                yield CollatedBatch(batch, self.source.samples_in(batch))
