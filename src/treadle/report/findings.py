"""Rules that find divergence, overfitting, dead layers and slow data loading in a run.

Every rule compares medians, against the noise that the run itself shows: a false alarm would
teach readers to ignore the true ones.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.files import PathLike
from treadle.diagnose.record import ActivationRecord
from treadle.history import History
from treadle.report.record import RunRecord
from treadle.report.text import format_duration, format_value

RECENT_UPDATES = 10
WINDOWS = 40
CONSTANT = 1e-6  # Outputs that deviate less than this carry nothing.


@dataclass(frozen=True)
class Finding:
    """A fault that was found in a run, with its evidence and what to try.

    Attributes:
        kind: `"crashed"`, `"diverging"`, `"overfitting"`, `"dead layer"` or `"waiting for data"`.
        title: The fault in a few words.
        evidence: The numbers that show it.
        advice: What usually helps.
    """

    kind: str
    title: str
    evidence: str
    advice: str

    def __str__(self) -> str:
        return f"{self.title}. {self.evidence} {self.advice}"


def findings(run: PathLike | History) -> list[Finding]:
    """Return a `td.Finding` for each fault in a run, such as divergence or overfitting.

    Args:
        run: A run's folder, or a `History`, of which only the loss curves can be checked.

    - `crashed`: an error ended the latest fit.
    - `diverging`: the loss ends at its highest, over 1,000 times its start; or stays above twice
      its start for the second half; or shot up sixfold and settled no lower than it began; or the
      median of the last 10 updates has given back half of the gain, beyond the best window's noise.
    - `overfitting`: for the last tenth of the epochs (at least 3), the validation loss is above its
      low by 10%, by 3% of its gain and by 5 times its noise, while the training loss has fallen
      another 10%.
    - `dead layer`: in the latest sample of `td.Activations`, a layer has a constant output and no
      gradient, or about 99% of a ReLU's outputs are zero. The first of a chain is named.
    - `waiting for data`: getting batches took at least half of the time after startup, and 0.25 s.

    Losses are compared only since the latest change of loss or data, and not at all for
    `td.Phases`, whose adversarial losses may rise in a healthy run.

    >>> import treadle as td
    >>> history = td.History()
    >>> for step, loss in enumerate([1.0, 40.0, 9e3, 2e6], 1):
    ...     history.add_step(step, loss, lr=1.0, grad_norm=1.0)
    >>> [finding.kind for finding in td.findings(history)]
    ['diverging']
    """
    if isinstance(run, History):
        return diverging(run) + overfitting(run)
    return examine(RunRecord(run))


def examine(run: RunRecord) -> list[Finding]:
    """Apply every rule to a run."""
    found = []
    if run.status == "crashed":
        evidence = run.reason or "An error ended the fit."
        advice = "Fix the cause; Run(path, resume=True) continues from the newest checkpoint."
        found.append(Finding("crashed", f"Crashed after step {run.step:,}", evidence, advice))
    task = run.settings.get("loss")
    if not (isinstance(task, dict) and task.get("class") == "Phases"):  # A GAN's losses may rise.
        found += diverging(run.history, run.comparable_after)
        found += overfitting(run.history, run.comparable_after)
    layers = run.settings.get("model", {}).get("layers", {})
    rectifiers = {name for name, text in layers.items() if text.startswith(("ReLU(", "ReLU6("))}
    for record in run.measurements.activations:
        found += dead_layers(record, rectifiers)
    return list(dict.fromkeys(found + waiting_for_data(run.measurements.timing)))


def diverging(history: History, after: int = 0) -> list[Finding]:
    """Find a training loss that has blown up, or lost most of its gain, since the step `after`."""
    columns = history.step_columns()
    kept = (columns["step"] > after) & np.isfinite(columns["loss"])
    steps, losses = columns["step"][kept], columns["loss"][kept]
    if len(losses) < 3:
        return []
    first, latest = losses[0], np.median(losses[-RECENT_UPDATES:])
    beginning = f"The training loss began at {format_value(first)}"
    evidence = None
    if losses[-1] == losses.max() and losses[-1] > first + 1000 * abs(first):
        evidence = f"{beginning}, and reached {format_value(losses[-1])} at step {steps[-1]:,}."
    elif len(losses) >= 2 * RECENT_UPDATES:
        windows = np.array_split(losses, min(WINDOWS, len(losses) // RECENT_UPDATES))
        index = int(np.argmin([np.median(window) for window in windows]))
        calm = windows[index]
        low, floor = np.median(calm), losses[len(losses) // 2 :].min()
        gain = max(np.median(losses[:3]) - low, abs(low))
        # Only where batches agree this well does the first one tell the level at the start.
        steady = _robust_std(losses[-RECENT_UPDATES:]) < abs(latest) / 5
        if latest - low > max(gain / 2, 6 * _robust_std(calm), calm.max() - low):
            step = steps[sum(map(len, windows[: index + 1])) - 1]
            evidence = (
                f"The training loss was down to about {format_value(low)} by step {step:,}, and is "
                f"about {format_value(latest)} in the last {RECENT_UPDATES} updates."
            )
        elif floor > first + abs(first):
            evidence = (
                f"{beginning}, and stayed above {format_value(floor)} in the run's second half."
            )
        elif steady and losses.max() > first + 5 * abs(first) and latest > first - abs(first) / 10:
            evidence = (
                f"{beginning}, shot up to {format_value(losses.max())} at step "
                f"{steps[losses.argmax()]:,}, and is still about {format_value(latest)}."
            )
    advice = "Lower the learning rate (find_lr suggests one), warm up, or clip the gradients."
    return [Finding("diverging", "Diverging", evidence, advice)] if evidence else []


def overfitting(history: History, after: int = 0) -> list[Finding]:
    """Find a validation loss that has clearly risen while the training loss went on falling."""
    names = (name for row in history.rows[-1:] for name in row if name.startswith("valid_"))
    loss = next(
        (name for name in names if name.partition("/")[2] == "loss" or name == "valid_loss"),
        "valid_loss",
    )
    rows = [
        row
        for row in history.rows
        if row["step"] > after
        and np.isfinite([row.get("train_loss", np.nan), row.get(loss, np.nan)]).all()
    ]
    if len(rows) < 5:
        return []
    train, valid = (np.array([row[key] for row in rows]) for key in ("train_loss", loss))
    best, recent = int(valid.argmin()), max(3, len(rows) // 10)
    if best >= len(rows) - recent:
        return []
    around = slice(max(best - 1, 0), best + 2)  # One lucky epoch is no level to measure from.
    low, latest = np.median(valid[around]), np.median(valid[-recent:])
    noise = _robust_std(np.diff(valid[best:])) / np.sqrt(2)
    margin = max(0.1 * abs(low), 0.03 * (valid[0] - low), 5 * noise)
    stayed_up = valid[-recent:].min() > low + margin / 2
    trained_on = np.median(train[-recent:]) < train[best] - 0.1 * abs(train[best])
    if latest - low <= margin or not stayed_up or not trained_on:
        return []
    evidence = (
        f"The validation loss was lowest at step {rows[best]['step']:,.0f}, at "
        f"{format_value(valid[best])}, and has risen to {format_value(valid[-1])}, while the "
        f"training loss went from {format_value(train[best])} to {format_value(train[-1])}."
    )
    advice = "Use that epoch's weights, stop early, regularise or add data."
    title = f"Overfitting since epoch {rows[best]['epoch']:,.0f}"
    return [Finding("overfitting", title, evidence, advice)]


def dead_layers(record: ActivationRecord, rectifiers: Collection[str] = ()) -> list[Finding]:
    """Find layers whose output is constant, and `rectifiers` whose output is nearly all zeros.

    Small outputs alone are no fault. Of a chain of dead layers, the first is named as the cause.
    """
    columns = {name: record.columns(name) for name in record.layers}
    newest = max((layer["step"][-1] for layer in columns.values()), default=0)
    dead = {}
    for name, layer in columns.items():
        constant = (layer["std"] < CONSTANT) & (record.histogram(name).sum(1) > 1)
        # For outputs that are never negative, (mean / deviation)**2 is about the nonzero part.
        sparse = (layer["dead"] >= 0.98) & (layer["mean"] < 0.1 * layer["std"])
        dead[name] = (constant | (sparse & (name in rectifiers))) & (layer["step"][-1] == newest)

    found = []
    for is_dead, chain in groupby(dead, lambda name: dead[name][-1]):
        name, *later = chain
        layer = columns[name]
        if not is_dead or layer["grad_norm"][-1] > 0:  # It may be a layer that starts from zero.
            continue
        since = layer["step"][np.flatnonzero(~dead[name]).max(initial=-1) + 1]
        evidence = (
            f"At step {newest:,}, its outputs had mean {format_value(layer['mean'][-1])} and "
            f"standard deviation {format_value(layer['std'][-1])}, with "
            f"{layer['dead'][-1]:.1%} of them near zero."
        )
        evidence += f" It has been dead since step {since:,}." if since < newest else ""
        evidence += f" The layers after it are dead too, up to {later[-1]!r}." if later else ""
        advice = (
            "Check its initialisation and inputs, lower the learning rate, or use a leaky ReLU."
        )
        found.append(Finding("dead layer", f"Dead layer {name!r}", evidence, advice))
    return found


def waiting_for_data(timing: Mapping[str, float]) -> list[Finding]:
    """Find a run that spent at least half of its time, and a quarter of a second, on `data`."""
    waited, total = timing.get("data", 0.0), sum(timing.values()) - timing.get("startup", 0.0)
    if waited < max(0.25, total / 2):
        return []
    evidence = (
        f"Getting batches took {format_duration(waited)}, {waited / total:.0%} of the time after "
        f"startup. The updates took {format_duration(timing.get('step', 0.0))}."
    )
    advice = "Raise num_workers, prepare samples ahead, or pass arrays if they fit in memory."
    return [Finding("waiting for data", "Waiting for data", evidence, advice)]


def _robust_std(values: NDArray[Any]) -> float:
    """Estimate the standard deviation in a way that a few outliers cannot sway."""
    return float(1.4826 * np.median(np.abs(values - np.median(values))))
