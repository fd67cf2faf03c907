"""Matplotlib figures that need no display and do not touch pyplot's state.

Importing this module imports matplotlib, so import it where a plot is asked for.
"""

import io
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from treadle.paths import as_path

_MOST_POINTS = 1000
MOST_LABELS = 10


class NotebookFigure(Figure):
    """A figure that shows in a notebook although pyplot has not set up its inline backend."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def panels(count: int) -> tuple[Figure, list[Axes]]:
    """Make a figure with `count` panels, at most three to a row."""
    height = math.ceil(count / 3)
    width = math.ceil(count / height)
    figure = NotebookFigure(figsize=(4.4 * width, 3.2 * height), layout="constrained")
    axes = [figure.add_subplot(height, width, index + 1) for index in range(count)]
    for panel in axes:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save(figure: Figure, path: str | PathLike[str] | None) -> Figure:
    """Write `figure` to `path` if there is one, making its folder, and return the figure."""
    if path is not None:
        file = as_path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file, dpi=120)
    return figure


def curves_by_panel(rows: Sequence[Mapping[str, float]]) -> dict[str, dict[str, str]]:
    """Return each score's columns with their labels: stages, validation sets, vectors' entries.

    >>> curves_by_panel([dict.fromkeys(["valid_a/loss", "valid_a/f1/0"], 0.5)])
    {'loss': {'valid_a/loss': 'valid a'}, 'f1': {'valid_a/f1/0': 'valid a 0'}}
    """
    keys = dict.fromkeys(key for row in rows for key in row if key.startswith(("train_", "valid_")))
    curves: dict[str, dict[str, str]] = {}
    for key in keys:
        label, _, name = key.partition("_")
        first, _, rest = name.partition("/")
        # A phase's loss is named like a set's, but training reports it too.
        if f"{label}_{first}/loss" in keys and f"train_{first}/loss" not in keys and rest:
            label, name = f"{label} {first}", rest
        if entry := re.fullmatch(r"(.+)/(\d+)", name):
            label, name = f"{label} {entry[2]}", entry[1]
        curves.setdefault(name, {})[key] = label
    return curves


def plot_history(
    steps: Mapping[str, NDArray[Any]],
    rows: Sequence[Mapping[str, float]],
    best_step: int | None,
    path: str | PathLike[str] | None,
) -> Figure:
    """Draw the loss, each metric and the learning rate against the step, in a panel each."""
    curves = {"loss": dict[str, str]()} | curves_by_panel(rows)
    figure, axes = panels(len(curves) + 1)

    step, loss = _downsample(steps["step"]), _downsample(steps["loss"])
    axes[0].plot(step, loss, color="C0", alpha=0.3, linewidth=1, label="updates")
    for panel, (name, labels) in zip(axes, curves.items(), strict=False):
        others = (f"C{index}" for index in itertools.count(1))
        for key, label in labels.items():
            points = [(row["step"], row[key]) for row in rows if key in row]
            color, marker = "C0" if label == "train" else next(others), "." * (len(points) <= 50)
            label = label.replace("$", r"\$")
            panel.plot(*zip(*points, strict=True), color=color, marker=marker, label=label)
        if best_step is not None:
            panel.axvline(best_step, color="0.4", linestyle=":", label="best")
        panel.set_ylabel(name, parse_math=False)
        if len(labels) <= MOST_LABELS:
            panel.legend(frameon=False)
    if spans_decades(axes[0]):
        axes[0].set_yscale("log")

    axes[-1].plot(step, _downsample(steps["lr"]), color="C2")
    axes[-1].set_ylabel("learning rate")
    for panel in axes:
        panel.set_xlabel("step")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if panel is not axes[0]:
            panel.sharex(axes[0])
    return save(figure, path)


def _downsample(values: NDArray[Any]) -> NDArray[Any]:
    """Average neighbouring values until they are few enough to draw quickly."""
    window = max(math.ceil(len(values) / _MOST_POINTS), 1)
    finite = pd.Series(values).where(np.isfinite(values))  # A window with none is a gap.
    return np.asarray(finite.groupby(np.arange(len(values)) // window).mean())


def spans_decades(panel: Axes) -> bool:
    """Return whether a linear axis would flatten the end of the curves."""
    low, high = panel.dataLim.intervaly
    return bool(0 < 30 * low < high)
