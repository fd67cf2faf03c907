"""The progress bar and the table of epochs."""

import math
import shutil
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle.history import epoch_columns
from treadle.protocols import Callback, TrainerView

_SMOOTHING_STEPS = 50
_COUNT_WIDTHS = {"epoch": 5, "step": 7, "skipped": 7}
_NUMBER_WIDTH = 9
_BAR = "{desc}{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{remaining} left, {rate_fmt}{postfix}]"
_COUNTER = "{desc}step {n_fmt} [{elapsed}, {rate_fmt}{postfix}]"


class Progress(Callback):
    """Print a table row for each epoch and, in a terminal or notebook, a bar.

    The bar shows the time left, the updates a second, the throughput, the mean loss of the last 50
    updates, the latest validation results, the learning rate and, on a GPU, the peak memory. A file
    or pipe gets the table alone. Only rank 0 prints. `fit(progress=True)` adds this callback.

    Everything goes to standard output, including the reason for an early stop.

    >>> Progress().order  # Last, so that it shows what other callbacks did.
    1000
    """

    order = 1000
    main_process_only = True

    def __init__(self) -> None:
        self._bar: Any = None
        self._shows_bar = False
        self._columns: list[str] = []

    def before_fit(self, trainer: TrainerView) -> None:
        self._columns = []
        self._shows_bar = sys.stdout is not None and (_in_notebook() or sys.stdout.isatty())

    def before_epoch(self, trainer: TrainerView) -> None:
        # Epochs can be far shorter than a tick, and drawing each of them would slow the fit.
        if self._bar is None:
            self.on_tick(trainer)

    def on_tick(self, trainer: TrainerView) -> None:
        if not self._shows_bar:
            return
        plan, state = trainer.plan, trainer.state
        done = state.step - plan.first_step
        if self._bar is None:
            # Not in before_fit: a resumed run learns only afterwards how far it had come.
            self._bar = _open_bar(done, plan.steps)
        self._bar.n = done
        if plan.epochs:
            epoch = min(state.epoch - plan.first_epoch + 1, plan.epochs)
            self._bar.set_description_str(f"epoch {epoch}/{plan.epochs} ", refresh=False)
        self._bar.set_postfix_str(_latest(trainer))

    def after_epoch(self, trainer: TrainerView) -> None:
        row = _shown(trainer.history.rows[-1])
        if not row.keys() <= set(self._columns):
            self._columns = epoch_columns([dict.fromkeys(self._columns, 0), row])
            self._print(self._line({name: name for name in self._columns}))
        self._print(self._line({name: _format(name, value) for name, value in row.items()}))

    def after_fit(self, trainer: TrainerView) -> None:
        if self._bar is not None:
            self._bar.total = None  # A notebook would keep a bar short of its total, in red.
            self._bar.close()
        self._bar, self._shows_bar = None, False
        if reason := trainer.state.stop_reason:
            self._print(f"Stopped at step {trainer.state.step}: {reason}")

    def _line(self, cells: Mapping[str, str]) -> str:
        return "  ".join(
            cells.get(name, "-").rjust(max(len(name), _COUNT_WIDTHS.get(name, _NUMBER_WIDTH)))
            for name in self._columns
        )

    def _print(self, line: str) -> None:
        if self._bar is not None:
            self._bar.clear()  # The next tick draws it again, below the new line.
        print(line, flush=True)


def _shown(values: Mapping[str, float]) -> dict[str, float]:
    """Leave out the entries of vectors, such as each class's recall, which would fill the line."""
    return {name: v for name, v in values.items() if not name.rpartition("/")[2].isdigit()}


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


def _open_bar(done: int, total: int | None) -> Any:
    with warnings.catch_warnings():
        # Without ipywidgets tqdm draws a text bar, which is good enough not to warn about.
        warnings.filterwarnings("ignore", message="IProgress not found")
        from tqdm.auto import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # No thread: it would outlive the fit, and data loaders fork.

    # tqdm's own measurement leaves no room at all on a terminal that reports no size.
    width, height = shutil.get_terminal_size()
    return Bar(
        total=total,
        initial=done,
        unit="step",
        file=sys.stdout,
        leave=False,
        ncols=None if _in_notebook() else width - 1,
        nrows=height,
        bar_format=_BAR if total else _COUNTER,
    )


def _latest(trainer: TrainerView) -> str:
    history = trainer.history
    losses = history.step_columns(max(0, history.step_count - _SMOOTHING_STEPS))["loss"]
    losses = losses[np.isfinite(losses)]
    values = {"loss": losses.mean()} if len(losses) else {}
    # Without validation data, those would be an earlier fit's.
    validates = any(name.startswith("valid_") for name in trainer.plan.monitors)
    metrics = _shown(trainer.state.metrics) if validates else {}
    values |= {name: value for name, value in metrics.items() if name.startswith("valid_")}
    if math.isfinite(trainer.state.lr):
        values["lr"] = trainer.state.lr
    shown = [_throughput(name, value) for name, value in trainer.state.throughput.items()]
    return ", ".join(shown + [f"{name}={value:.4g}" for name, value in values.items()])


def _throughput(name: str, value: float) -> str:
    if name == "peak_memory_mb":
        return f"peak {value:,.0f} MB"
    return f"{value:,.{0 if value >= 100 else 1}f} {name.removesuffix('_per_second')}/s"


def _format(name: str, value: float) -> str:
    if name in _COUNT_WIDTHS:
        return f"{value:.0f}"
    if name == "seconds":
        return f"{value:.2f}"
    if name != "lr" and (value == 0 or 1e-3 <= abs(value) < 1e4):
        return f"{value:.4f}"
    return f"{value:.2e}"
