"""The checkpoints of a run: their names and order, which is best, and which must stay."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from treadle.checkpoint import files
from treadle.checkpoint.backend import LOCAL, Storage
from treadle.checkpoint.files import DamagedError
from treadle.checkpoint.format.checkpoint import OWN_FILES, Checkpoint, frozen_path, read_checkpoint
from treadle.checkpoint.format.layout import FROZEN
from treadle.errors import RunError, TreadleWarning

CHECKPOINTS = "checkpoints"
KEPT_FITS = 5
FOLDER_NAME = re.compile(r"([0-9]{6,})-step-[0-9]+(\.damaged)?")
FROZEN_NAME = re.compile(r"weights-[0-9a-f]{16}")


def next_path(run: Path, step: int, storage: Storage) -> Path:
    """Name the next checkpoint. A sequence number leads, as steps repeat and can go back."""
    number = max((number for number, _ in _numbered(run, storage)), default=0) + 1
    return run / CHECKPOINTS / f"{number:06d}-step-{step}"


def checkpoint_paths(run: Path, storage: Storage = LOCAL) -> list[Path]:
    """List the checkpoints' folders, intact or not, oldest first."""
    return [
        path for _, path in _numbered(run, storage) if not path.suffix and not _is_vacated(path)
    ]


def read_all(
    run: Path, storage: Storage, *, warn: bool = True, known: Sequence[Checkpoint] = ()
) -> list[Checkpoint]:
    """Open every checkpoint whose manifest can be read, oldest first, reusing those `known`."""
    found, opened = [], {checkpoint.path: checkpoint for checkpoint in known}
    for path in checkpoint_paths(run, storage):
        try:
            found.append(opened.get(path) or read_checkpoint(path, storage))
        except DamagedError as error:
            if warn and path.exists():  # Otherwise the writer has just cleaned it up.
                _warn_skipped(path, error)
    return found


def first_intact(paths: Sequence[Path], storage: Storage) -> Checkpoint:
    """Return the first of these checkpoints that is intact, and warn of each before it."""
    failures: dict[Path, DamagedError] = {}
    for path in paths:
        try:
            checkpoint = read_checkpoint(path, storage)
            checkpoint.verify()
        except DamagedError as error:
            failures[path] = error
            continue
        for skipped, failure in failures.items():
            _warn_skipped(skipped, failure)
        return checkpoint
    raise DamagedError(
        f"No checkpoint in {storage.locate(paths[0].parent)} can be used. "
        f"{' '.join(map(str, failures.values()))} "
        "Restore them from a backup, or start again in another folder."
    )


def rankings(checkpoints: Sequence[Checkpoint]) -> list[list[Checkpoint]]:
    """Rank the scored checkpoints, best first, with ties going to the older.

    Scores of different metrics do not compare, so each has a ranking; the latest one's is first.
    """
    groups: dict[tuple[str | None, str], list[Checkpoint]] = defaultdict(list)
    for checkpoint in reversed(checkpoints):
        info = checkpoint.info
        if info.get("score") is not None and not math.isnan(info["score"]):
            groups[info.get("monitor"), info["mode"]].insert(0, checkpoint)
    return [
        sorted(group, key=lambda each: each.info["score"], reverse=mode == "max")
        for (_, mode), group in groups.items()
    ]


def by_name(checkpoints: Sequence[Checkpoint]) -> dict[str, Checkpoint]:
    """Return the named checkpoints. A name that was used again belongs to the newer."""
    return {each.info["name"]: each for each in checkpoints if each.info.get("name") is not None}


def last_of_fits(checkpoints: Sequence[Checkpoint]) -> dict[int, Checkpoint]:
    """Return the last checkpoint of each of the latest `KEPT_FITS` fits, by the fit's number."""
    last = {each.info["fit"]: each for each in checkpoints if "fit" in each.info}
    return {number: last[number] for number in last if number > max(last) - KEPT_FITS}


def expendable(checkpoints: Sequence[Checkpoint], keep: int, best: int) -> list[Checkpoint]:
    """List all but the newest `keep`, the best `best`, the named, and the ends of recent fits."""
    kept = [*checkpoints[-keep:], *by_name(checkpoints).values()]
    kept += last_of_fits(checkpoints).values()
    kept += [checkpoint for ranking in rankings(checkpoints) for checkpoint in ranking[:best]]
    paths = {checkpoint.path for checkpoint in kept}
    return [checkpoint for checkpoint in checkpoints if checkpoint.path not in paths]


def unused_frozen(run: Path, checkpoints: Sequence[Checkpoint], storage: Storage) -> list[Path]:
    """Return the folders of frozen weights that none of these checkpoints refers to."""
    used = {frozen_path(run, checkpoint.frozen) for checkpoint in checkpoints}
    stored = [path for path in storage.list(run / FROZEN) if FROZEN_NAME.fullmatch(path.name)]
    return [path for path in stored if path not in used and not _is_vacated(path)]


def find(run: Path, which: str | int, storage: Storage) -> Checkpoint:
    """Return a run's `"newest"` or `"best"` checkpoint, or the one with this name or step."""
    if which == "newest":
        checkpoints, paths = [], checkpoint_paths(run, storage)[::-1]
    else:
        checkpoints = read_all(run, storage)
        if which == "best":
            matches = next(iter(rankings(checkpoints)), [])
        elif isinstance(which, str):
            matches = [each for name, each in by_name(checkpoints).items() if name == which]
        else:
            matches = [each for each in reversed(checkpoints) if each.info["step"] == which]
        paths = [checkpoint.path for checkpoint in matches]
    if paths:
        return first_intact(paths, storage)
    if not checkpoints:
        raise RunError(f"The run in {storage.locate(run)} has no checkpoint yet.")
    raise RunError(
        f"The run in {storage.locate(run)} has no checkpoint {which!r}"
        f"{', as none was saved with a score' if which == 'best' else ''}. It has the steps "
        f"{[each.info['step'] for each in checkpoints]} and the names {list(by_name(checkpoints))}."
    )


def _numbered(run: Path, storage: Storage) -> list[tuple[int, Path]]:
    folder = run / CHECKPOINTS
    with files.reporting("read", folder):
        paths = storage.list(folder)
    named = [(FOLDER_NAME.fullmatch(path.name), path) for path in paths]
    return sorted((int(match[1]), path) for match, path in named if match)


def _is_vacated(path: Path) -> bool:
    """Return whether the checkpoint was removed, and its folder kept for a user's files."""
    return not any((path / name).exists() for name in OWN_FILES) and any(path.glob("*"))


def _warn_skipped(path: Path, error: DamagedError) -> None:
    warnings.warn(f"Skipped the checkpoint {path.name}: {error}", TreadleWarning, stacklevel=4)
