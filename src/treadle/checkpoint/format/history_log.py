"""A run's history on disk: a log that only grows, even when the history is cut back.

`history.jsonl` has a sealed line for each change. The numbers of the step rows, which are many,
lie in `steps.bin`. The history at any earlier time is the log up to that time's marker.
"""

import json
import warnings
import zlib
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from treadle.checkpoint import files
from treadle.checkpoint.format.codec import decode, encode
from treadle.errors import TreadleWarning
from treadle.history import History

LOG = "history.jsonl"
STEPS = "steps.bin"
HISTORY_FILES = (LOG, STEPS)
LOST = 0  # The step of a row that could not be read, while it holds a place for the log's cuts.

Change = tuple[dict[str, Any], bytes]  # A line of the log, and the step rows that go with it.


class Marker(TypedDict):
    """A point in the log: its length and checksum there, and the length of the steps file."""

    bytes: int
    crc32: int
    step_bytes: int


START = Marker(bytes=0, crc32=0, step_bytes=0)


def read_history(
    run: Path, marker: Marker | None, *, to_end: bool = False, info: dict[str, Any] | None = None
) -> History:
    """Replay the log up to `marker`. If it is damaged there, warn and return what can be read.

    Args:
        run: The run's folder.
        marker: A point that the log is known to have reached.
        to_end: Continue for as long as the log is intact: a crash may have torn what follows.
        info: That of the checkpoint whose moment is wanted, which may lie before its marker.
    """
    history, damaged = _replay(run, marker or START, to_end)
    if info is not None and "extent" in info:
        steps, epochs, history.best_step = info["extent"]
        if (steps, epochs) != (history.step_count, len(history.rows)):
            cut(history, steps, epochs)
    if damaged is not None:
        state = history.state_dict()
        found = state["steps"]["step"] != LOST
        steps = {name: column[found] for name, column in state["steps"].items()}
        history.load_state_dict(state | {"steps": steps})
        if info is not None:
            history.truncate(info["step"])
        warnings.warn(
            f"{damaged} is damaged, or was written anew after damage, so the history may lack "
            f"rows: {history.step_count} updates and {len(history.rows)} epochs could be read. "
            "The checkpoints are not affected.",
            TreadleWarning,
            stacklevel=2,
        )
    return history


def _replay(run: Path, marker: Marker, to_end: bool) -> tuple[History, Path | None]:
    """Return what the log holds, and a file that is damaged before `marker`, if one is."""
    log = _read(run / LOG)  # First: a writer adds the step rows before the line that names them.
    steps = memoryview(_read(run / STEPS))
    whole = len(log) >= marker["bytes"] and zlib.crc32(log[: marker["bytes"]]) == marker["crc32"]
    history, start, damaged = History(), 0, None if whole else run / LOG
    for line in (log[: marker["bytes"]] if whole and not to_end else log).splitlines(True):
        if not files.is_sealed(line):
            break
        entry = decode(json.loads(line))
        size = 8 * entry["steps"] * len(entry["columns"]) if "steps" in entry else 0
        block = steps[start : start + size]
        if not size or zlib.crc32(block) == entry["steps_crc32"]:
            _apply(history, entry, block)
        elif start >= marker["step_bytes"]:
            break
        else:
            damaged = damaged or run / STEPS
            history.extend_steps(dict.fromkeys(History().step_columns(), [LOST] * entry["steps"]))
        start += size
    return history, damaged


class HistoryLog:
    """Write a run's history onward from `marker`. The first `record` drops what lies beyond it.

    Damaged files are renamed to `NAME.damaged`, and the history is written anew.

    Attributes:
        marker: The point that the log has reached.
    """

    def __init__(self, run: Path, marker: Marker | None) -> None:
        self.marker = marker or START
        self._run = run
        self._stored, self._damaged = _replay(run, self.marker, False)
        self._trimmed = False

    def record(self, history: History) -> None:
        """Append what turns the stored history into `history`. A failure can be retried."""
        lengths = {LOG: self.marker["bytes"], STEPS: self.marker["step_bytes"]}
        if self._damaged or any(_size(self._run / name) < lengths[name] for name in lengths):
            self._start_anew()
        changes = _changes(self._stored, history)
        if self._trimmed and not changes:
            return
        lines = b"".join(files.seal(encode(entry, place=("history",))) for entry, _ in changes)
        blocks = b"".join(block for _, block in changes)
        _write_at(self._run / STEPS, self.marker["step_bytes"], blocks)
        _write_at(self._run / LOG, self.marker["bytes"], lines)
        self._trimmed = True
        self.marker = Marker(
            bytes=self.marker["bytes"] + len(lines),
            crc32=zlib.crc32(lines, self.marker["crc32"]),
            step_bytes=self.marker["step_bytes"] + len(blocks),
        )
        for entry, block in changes:
            _apply(self._stored, entry, block)

    def _start_anew(self) -> None:
        for path in (self._run / name for name in HISTORY_FILES):
            with files.reporting("set aside", path):
                if path.exists():
                    path.replace(path.with_name(f"{path.name}.damaged"))
        self.marker, self._stored, self._damaged, self._trimmed = START, History(), None, False


def cut(history: History, steps: int, epochs: int) -> None:
    """Keep the first `steps` step rows and `epochs` epoch rows."""
    state = history.state_dict()
    built_in = History().step_columns()
    state["rows"], state["throughput"] = state["rows"][:epochs], state["throughput"][:epochs]
    state["steps"] = {
        name: column[:steps]
        for name, column in state["steps"].items()
        if name in built_in or not np.isnan(column[:steps]).all()
    }
    history.load_state_dict(state)


def _changes(stored: History, history: History) -> list[Change]:
    changes: list[Change] = []
    steps, epochs = _shared_steps(stored, history), _shared_epochs(stored, history)
    if (steps, epochs) != (stored.step_count, len(stored.rows)):
        changes.append(({"cut": {"steps": steps, "epochs": epochs}}, b""))
    if added := history.step_count - steps:
        columns = history.step_columns(steps)
        block = b"".join(np.asarray(columns[name], _dtype(name)).tobytes() for name in columns)
        entry = {"steps": added, "columns": list(columns), "steps_crc32": zlib.crc32(block)}
        changes.append((entry, block))
    changes += [
        ({"epoch": row} | ({"throughput": speed} if speed else {}), b"")
        for row, speed in zip_longest(history.rows[epochs:], history.throughput_rows[epochs:])
    ]
    if history.best_step != stored.best_step:
        changes.append(({"best": history.best_step}, b""))
    return changes


def _apply(history: History, entry: dict[str, Any], block: bytes | memoryview) -> None:
    match entry:
        case {"steps": rows, "columns": names}:
            history.extend_steps(
                {
                    name: np.frombuffer(block, _dtype(name), rows, 8 * rows * position)
                    for position, name in enumerate(names)
                }
            )
        case {"epoch": row}:
            history.add_epoch(row, entry.get("throughput"))
        case {"best": step}:
            history.best_step = step
        case {"cut": {"steps": steps, "epochs": epochs}}:
            cut(history, steps, epochs)


def _shared_steps(stored: History, history: History) -> int:
    """Count the leading step rows that the two have in common.

    A history that was cut back may have grown again since. Then its row in the place of the last
    stored one differs, and only then are the others compared.
    """
    count = stored.step_count
    if count == 0:
        return 0
    if history.step_count >= count and _equal_rows(stored, history, count - 1, 1):
        return count
    return _equal_rows(stored, history, 0, min(count, history.step_count))


def _equal_rows(first: History, second: History, start: int, limit: int) -> int:
    ours, theirs = first.step_columns(start), second.step_columns(start)
    absent = np.full(limit, np.nan)
    differs = np.zeros(limit, bool)
    for name in ours.keys() | theirs.keys():
        one, other = ours.get(name, absent)[:limit], theirs.get(name, absent)[:limit]
        differs |= one.view(np.int64) != other.view(np.int64)  # By their bits, for NaN's sake.
    return int(differs.argmax()) if differs.any() else limit


def _shared_epochs(stored: History, history: History) -> int:
    count = len(stored.rows)
    if stored.rows[-1:] == history.rows[count - 1 : count]:
        return count
    pairs = enumerate(zip(stored.rows, history.rows, strict=False))
    differing = (position for position, (one, other) in pairs if one != other)
    return next(differing, min(count, len(history.rows)))


def _dtype(column: str) -> str:
    return "<i8" if column == "step" else "<f8"


def _read(path: Path) -> bytes:
    with files.reporting("read", path):
        return path.read_bytes() if path.exists() else b""


def _size(path: Path) -> int:
    with files.reporting("read", path):
        return path.stat().st_size if path.exists() else 0


def _write_at(path: Path, length: int, data: bytes) -> None:
    with files.reporting("write", path), path.open("ab") as file:
        if file.tell() > length:
            file.truncate(length)
        file.write(data)
