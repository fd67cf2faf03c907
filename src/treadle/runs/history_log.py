"""A run's history on disk: a log that only grows, even when the history is cut back.

`history.jsonl` has a sealed line for each change. The numbers of the step rows, which are many,
lie in `steps.bin`. The history at any earlier time is the log up to that time's marker.
"""

import json
import zlib
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from treadle.history import History
from treadle.runs import files
from treadle.runs.codec import decode, encode
from treadle.runs.files import DamagedError

LOG = "history.jsonl"
STEPS = "steps.bin"
HISTORY_FILES = (LOG, STEPS)

Change = tuple[dict[str, Any], bytes]  # A line of the log, and the step rows that go with it.


class Marker(TypedDict):
    """A point in the log: its length and checksum there, and the length of the steps file."""

    bytes: int
    crc32: int
    step_bytes: int


START = Marker(bytes=0, crc32=0, step_bytes=0)


def read_history(run: Path, marker: Marker | None, *, to_end: bool = False) -> History:
    """Replay the log up to `marker`, before which any damage is an error.

    With `to_end`, go on for as long as the log is whole: a crash may have torn what follows.
    """
    marker = marker or START
    log = _read(run / LOG)  # First: a writer adds the step rows before the line that names them.
    steps = memoryview(_read(run / STEPS))
    if len(log) < marker["bytes"] or zlib.crc32(log[: marker["bytes"]]) != marker["crc32"]:
        raise DamagedError(f"{run / LOG} is missing or damaged: its checksum does not match.")
    history, start = History(), 0
    for line in (log if to_end else log[: marker["bytes"]]).splitlines(keepends=True):
        if not files.is_sealed(line):
            break
        entry = decode(json.loads(line))
        block = steps[:0]
        if "steps" in entry:
            block = steps[start : start + 8 * entry["steps"] * len(entry["columns"])]
            if zlib.crc32(block) != entry["steps_crc32"]:
                break
        _apply(history, entry, block)
        start += len(block)
    if start < marker["step_bytes"]:
        raise DamagedError(f"{run / STEPS} is missing or damaged: a checksum does not match.")
    return history


class HistoryLog:
    """Write a run's history onward from `marker`. The first `record` drops what lies beyond it.

    Attributes:
        marker: The point that the log has reached.
    """

    def __init__(self, run: Path, marker: Marker | None) -> None:
        self.marker = marker or START
        self._run = run
        self._stored = read_history(run, marker)
        self._trimmed = False

    def record(self, history: History) -> None:
        """Append what turns the stored history into `history`. A failure can be retried."""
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


def cut(history: History, steps: int, epochs: int) -> None:
    """Keep the first `steps` step rows and `epochs` epoch rows."""
    state = history.state_dict()
    built_in = History().step_columns()
    state["rows"] = state["rows"][:epochs]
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
    changes += [({"epoch": row}, b"") for row in history.rows[epochs:]]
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
            history.add_epoch(row)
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


def _write_at(path: Path, length: int, data: bytes) -> None:
    with files.reporting("write", path), path.open("ab") as file:
        if file.tell() < length:
            raise DamagedError(f"{path} was removed or cut short while the run was being written.")
        if file.tell() > length:
            file.truncate(length)
        file.write(data)
