"""One self-contained HTML page for a run, or for several compared."""

from collections.abc import Iterable, Sequence
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

from treadle.checkpoint import files
from treadle.checkpoint.files import PathLike
from treadle.errors import RunError
from treadle.history import epoch_columns
from treadle.report.findings import examine
from treadle.report.images import logged_images
from treadle.report.record import Row, RunRecord, read_runs
from treadle.report.text import (
    compare_settings,
    format_briefly,
    format_duration,
    format_value,
    is_detail,
)

OPENING = b"<!doctype html>\n<!-- treadle report -->\n"
MOST_ROWS = 100


def report(runs: PathLike | Iterable[PathLike], path: PathLike = "report.html") -> Path:
    """Write a page of curves, findings, settings, timing and activations, and return its path.

    Args:
        runs: A run's folder, or several to compare. They may be in progress, or have crashed.
        path: The HTML file, which needs no other file and no network. An earlier report there is
            replaced; any other file is refused.

    It shows the best epoch's scores and the latest test's; up to 18 curves, which above 300 points
    are medians in a band of the extremes; the settings and launches, with those that differ between
    runs first; the first, middle and latest of each logged image; and about 100 rows of the
    history. The best epoch is the one that `KeepBest` or `EarlyStopping` kept, or else the best by
    the run's `monitor`. Matrices are those of the best epoch (the latest, if that has no
    checkpoint) and the latest test. Time and activations come from the newest checkpoint. The page
    holds no script, and no weights are read.

    The status is `finished` (also after a callback's `stop`), `stopped` by `break`, `interrupted`
    by a signal, `crashed` by an error, or `unfinished` if the fit is in progress or was killed.

    >>> import tempfile, torch, treadle as td
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), run=folder)
    ...     _ = trainer.fit((torch.ones(8, 1), torch.ones(8)), epochs=3, progress=False)
    ...     td.report(folder, f"{folder}/report.html").name
    'report.html'
    """
    path = files.as_path(path)
    target = path.resolve()  # A link to a report stays a link.
    _check_replaceable(target)
    page = _render(read_runs(runs))
    with files.replacing(target) as partial:
        partial.write_bytes(OPENING + page.encode())
    return path


def score_columns(summaries: Iterable[dict[str, Any]]) -> list[str]:
    """List the losses and metrics that any of these summaries has."""
    names = dict.fromkeys(name for summary in summaries for name in summary)
    return [name for name in names if name.startswith(("train_", "valid_", "test_"))]


def config_columns(rows: Sequence[dict[str, Any]]) -> list[str]:
    """List the config keys whose values are not the same in all of these rows."""
    names = dict.fromkeys(name for row in rows for name in row if name.startswith("config."))
    return [name for name in names if any(row.get(name) != rows[0].get(name) for row in rows)]


def _check_replaceable(path: Path) -> None:
    with files.reporting("read", path):
        if not path.exists():
            return
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(OPENING)) == OPENING:
                    return
    raise RunError(
        f"{path} exists and is not a treadle report, so it is left alone. Name another file."
    )


def _render(runs: list[RunRecord]) -> str:
    from jinja2 import Environment, StrictUndefined

    from treadle.report import figures

    def finalize(value: object) -> object:
        return value if hasattr(value, "__html__") else format_value(value)  # As from a macro.

    environment = Environment(
        autoescape=True, undefined=StrictUndefined, finalize=finalize, trim_blocks=True
    )
    environment.filters["duration"] = format_duration
    environment.filters["brief"] = format_briefly
    environment.tests["detail"] = is_detail
    template = package_files("treadle.report").joinpath("page.html").read_text(encoding="utf-8")
    entries = [
        {
            "record": run,
            "summary": run.summary(),
            "color": figures.color(index),
            "findings": examine(run),
            "matrices": figures.matrix_pictures(run),
            "pictures": figures.activation_pictures(run),
            "images": logged_images(run),
            "rows": _table_rows(run),
            "columns": epoch_columns(run.history.rows),
        }
        for index, run in enumerate(runs)
    ]
    pictures, left_out = figures.curves(runs)
    differing, shared = compare_settings([run.flat_settings for run in runs])
    return environment.from_string(template).render(
        runs=entries,
        scores=score_columns(run.scores | run.tests for run in runs),
        varied=config_columns([run.config for run in runs]),
        curves=pictures,
        left_out=left_out,
        colors=figures.COLORS,
        differing=differing,
        shared=shared,
    )


def _table_rows(run: RunRecord) -> list[Row]:
    """Choose evenly spaced epochs for the table, with the best and the latest."""
    rows = run.history.rows
    stride = len(rows) // MOST_ROWS + 1
    return [
        row
        for index, row in enumerate(rows)
        if index % stride == 0 or row is run.best or row is rows[-1]
    ]
