"""The `treadle` command: demo, train, runs, show and report."""

import json
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.demo import demo
from treadle.engine.signals import Interrupted
from treadle.errors import RunError, SettingError, TreadleError
from treadle.history import epoch_columns
from treadle.paths import as_path
from treadle.report.findings import examine
from treadle.report.page import config_columns, report, score_columns
from treadle.report.record import RunRecord, find_runs
from treadle.report.text import format_briefly, format_duration, format_value, is_detail, printable

LEADING = ("name", "status", "epochs", "steps", "best_epoch")
TRAILING = ("lr", "seconds", "updated")
SHOWN_EPOCHS = 10

app = typer.Typer(
    help="Train from a config, and look into the runs that treadle has trained.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command("demo")
def run_demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="Where the new run's folder goes.")
    ] = Path("out"),
) -> None:
    """Train a small classifier on digits, and write its report."""
    with _plain_errors():
        demo(as_path(output, "--output"))


@app.command("train", context_settings={"ignore_unknown_options": True})
def train(
    config: Annotated[Path, typer.Argument(metavar="CONFIG.yaml", help="What to train.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(help="Such as --trainer.lr=0.01, or further YAML files to merge."),
    ] = None,
    print_config: Annotated[
        bool, typer.Option("--print-config", help="Check and print each run's config, and stop.")
    ] = False,
) -> None:
    """Train or resume the run, or the sweep, of a config. This imports the code that it names."""
    from treadle.configs.training import plan, train_all

    with _plain_errors():
        experiments = plan(config, overrides or [])
        if print_config:
            typer.echo("---\n".join(each.text() for each in experiments), nl=False)
            return
        try:
            train_all(experiments, lambda line: typer.echo(printable(line)))
        except Interrupted as signal:  # Typer would end with 130 after SIGTERM too.
            raise SystemExit(signal.code) from None


@app.command("runs")
def list_runs(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Or a URL. Searched to any depth.")],
    sort: Annotated[str, typer.Option(metavar="COLUMN", help="The column to sort by.")] = "name",
    reverse: Annotated[bool, typer.Option("--reverse", help="Largest first.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the runs in a folder, with their best scores and the config keys that differ."""
    with _plain_errors():
        summaries = _summaries(folder)
        varied = config_columns([row for row in summaries if row["status"] != "unreadable"])
        columns = [*LEADING[:2], *varied, *LEADING[2:], *score_columns(summaries), *TRAILING]
        if sort not in columns and not any(sort in row for row in summaries):
            raise SettingError(f"There is no column {sort!r}. Sort by: {', '.join(columns)}.")
        known = [row for row in summaries if _finite_or_none(row.get(sort)) is not None]
        unknown = [row for row in summaries if _finite_or_none(row.get(sort)) is None]
        rows = sorted(known, key=lambda row: _sort_key(row[sort]), reverse=reverse) + unknown
        if as_json:
            strict = [{name: _finite_or_none(row.get(name)) for name in columns} for row in rows]
            typer.echo(json.dumps(strict, indent=1, allow_nan=False))
        else:
            rows = [row | {name: format_briefly(row.get(name)) for name in varied} for row in rows]
            cells = [[row.get(name) for name in columns] for row in rows]
            _print_table([columns, *cells], 2 + len(varied))


@app.command("show")
def show_run(run: Annotated[str, typer.Argument(metavar="RUN", help="A folder or a URL.")]) -> None:
    """Print a run's scores, findings, latest epochs, checkpoints and settings."""
    with _plain_errors():
        record = RunRecord(run)
        _print_table(list(record.summary().items()), 2)
        for note in record.notes:
            typer.echo(printable(note))
        typer.echo("\nFindings")
        found = [str(finding) for finding in examine(record)]
        for finding in found or ["Nothing in the record points to a fault."]:
            typer.echo(printable(finding))

        rows = record.history.rows[-SHOWN_EPOCHS:]
        columns = epoch_columns(rows)
        epochs = [[row.get(name) for name in columns] for row in rows]
        _print_section("Latest epochs", [columns, *epochs] if rows else [], 0)
        timing = record.measurements.timing.items()
        _print_section("Time", [(name, format_duration(seconds)) for name, seconds in timing], 1)
        saved = [(each.path.name, each.info.get("name") or "") for each in record.checkpoints]
        _print_section("Checkpoints", saved, 2)
        settings = [line for line in record.flat_settings.items() if not is_detail(line[0])]
        _print_section("Settings", settings, 2)


@app.command("report")
def write_report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Folders or URLs.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The file. Only a report is ever replaced.")
    ] = Path("report.html"),
) -> None:
    """Write one HTML page for a run, or for several compared."""
    with _plain_errors():
        typer.echo(f"The report is in {printable(report(runs, output))}")


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Print each warning, and any error that the user can fix, as one line with no traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _print_error(message)
        try:
            yield
        except TreadleError as error:
            _print_error(error)
            raise typer.Exit(1) from None


def _print_error(message: object) -> None:
    typer.echo(f"treadle: {printable(message)}", err=True)


def _summaries(folder: str) -> list[dict[str, Any]]:
    """Summarise each run. One that cannot be read does not hide the others."""
    summaries: list[dict[str, Any]] = []
    for name, path in find_runs(folder).items():
        try:
            record = RunRecord(path, name)
            summaries.append(record.summary() | record.config)
        except RunError as error:
            _print_error(error)
            summaries.append({"name": name, "status": "unreadable"})
    if all(summary["status"] == "unreadable" for summary in summaries):
        raise typer.Exit(1)
    return summaries


def _sort_key(value: Any) -> tuple[bool, Any]:
    """Put numbers before other values, since a config key may hold both."""
    return (False, value) if isinstance(value, int | float) else (True, str(value))


def _finite_or_none(value: Any) -> Any:
    """Return `None` for NaN and infinity, which JSON lacks."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _print_section(title: str, rows: Sequence[Sequence[object]], text_columns: int) -> None:
    if rows:
        typer.echo(f"\n{title}")
        _print_table(rows, text_columns)


def _print_table(rows: Sequence[Sequence[object]], text_columns: int) -> None:
    """Print aligned columns: the first `text_columns` to the left, the others to the right."""
    cells = [[format_value(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = [
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        typer.echo("  ".join(padded).rstrip())
