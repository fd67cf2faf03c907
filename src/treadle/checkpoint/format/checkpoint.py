"""One checkpoint: a folder of weights, state and a manifest, which appears whole or not at all."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from treadle.checkpoint import files
from treadle.checkpoint.files import DamagedError, PathLike
from treadle.checkpoint.format.codec import decode, encode
from treadle.checkpoint.format.tensor_files import fits_safetensors, read_tensors, write_tensors
from treadle.copies import identity
from treadle.errors import RunError

MANIFEST = "checkpoint.json"
WEIGHTS = "model.safetensors"
STATE = "state.json"
STATE_TENSORS = "state.safetensors"
CONTENTS = (WEIGHTS, STATE, STATE_TENSORS)
OWN_FILES = (MANIFEST, *CONTENTS)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk. Files are checked against their checksums whenever they are read.

    Attributes:
        path: Its folder.
        info: Small facts, such as `step`, `epoch` and `metrics`.
        fingerprints: The length and checksum of each file.
    """

    path: Path
    info: dict[str, Any]
    fingerprints: dict[str, dict[str, int]] = field(repr=False)

    def weights(self) -> dict[str, Any]:
        """Read the weights to serve, ready for `model.load_state_dict`."""
        weights = read_tensors(self.checked(WEIGHTS))
        return weights | self._decode("other_weights")

    def state(self) -> Any:
        """Read the state that was saved with the weights. Tensors are on the CPU."""
        return self._decode("state")

    def verify(self) -> None:
        """Raise a `RunError` that names the first missing or damaged file, if there is one."""
        for name in CONTENTS:
            self.checked(name)

    def checked(self, name: str) -> Path:
        """Return the path of one of its files, once that is known to be whole."""
        path, written = self.path / name, self.fingerprints[name]
        with files.reading(path):
            found = files.fingerprint(path)
        if found["bytes"] != written["bytes"]:
            raise DamagedError(
                f"{path} is damaged: it has {found['bytes']:,} bytes of {written['bytes']:,}."
            )
        if found != written:
            raise DamagedError(f"{path} is damaged: its checksum does not match.")
        return path

    def _decode(self, part: str) -> Any:
        path = self.checked(STATE)
        tensors_in = cache(lambda name: read_tensors(self.checked(name)))
        with files.reading(path):
            text = path.read_bytes()
        try:
            return decode(json.loads(text)[part], lambda at: tensors_in(at[0])[at[1]])
        except (ValueError, KeyError, TypeError) as error:
            raise RunError(f"{path} is not a state that treadle wrote: {error!r}.") from error


def write_checkpoint(
    path: PathLike, weights: Mapping[str, Any], state: Any, info: Mapping[str, Any]
) -> Checkpoint:
    """Write a checkpoint, or replace the one at `path`. It is on the disk when this returns.

    Args:
        path: The folder to make. Anything there but a checkpoint or an empty folder is refused.
        weights: The plain model's `state_dict`, as it should be served.
        state: Whatever else is to be kept. A tensor that is also in `weights` is written once.
        info: Small facts without tensors, which can be read without loading the rest.

    >>> import tempfile, torch
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = write_checkpoint(folder, {"bias": torch.ones(2)}, {"seen": (1, 2)}, {"step": 5})
    ...     checkpoint = read_checkpoint(folder)
    ...     checkpoint.info, checkpoint.weights(), checkpoint.state()
    ({'step': 5}, {'bias': tensor([1., 1.])}, {'seen': (1, 2)})
    """
    return Draft(files.as_path(path), weights, state, info).commit()


def read_checkpoint(path: PathLike) -> Checkpoint:
    """Open the checkpoint in the folder `path`. Only its manifest is read for now."""
    path = files.as_path(path).resolve()
    with files.reporting("read", path):
        if not path.exists() and _aside(path, "replaced").is_dir():
            path = _aside(path, "replaced")  # Its writer died between two renames.
        if not path.is_dir():
            problem = "is a file, not a checkpoint folder" if path.exists() else "does not exist"
            raise DamagedError(f"{path} {problem}.")
    manifest = files.read_document(path / MANIFEST, "checkpoint")
    return Checkpoint(path, decode(manifest["info"]), manifest["files"])


class Draft:
    """A checkpoint whose bytes are written, under a hidden name.

    Making one is the only part of a save that training must wait for, and it copies nothing but
    into the operating system's cache. `commit` does the slow part, on any thread.
    """

    def __init__(
        self, path: Path, weights: Mapping[str, Any], state: Any, info: Mapping[str, Any]
    ) -> None:
        served = {key: value for key, value in weights.items() if fits_safetensors(value)}
        others = {key: value for key, value in weights.items() if key not in served}
        table = _TensorTable(served)
        document = {
            "state": encode(state, table.store),
            "other_weights": encode(others, table.store, ("model",)),
        }
        self._info = encode(dict(info), place=("info",))
        self.path = path.resolve()
        with files.reporting("write the checkpoint", self.path):
            _make_way(self.path)
        self._folder = files.partial_path(self.path)
        with self._discarded_on_failure():
            self._folder.mkdir()
            write_tensors(self._folder / WEIGHTS, served)
            write_tensors(self._folder / STATE_TENSORS, table.tensors)
            (self._folder / STATE).write_bytes(json.dumps(document, allow_nan=False).encode())

    def commit(self, *needs: Path, check: Callable[[], None] = lambda: None) -> Checkpoint:
        """Checksum and flush the files and `needs`. Unless `check` raises, name the folder."""
        with self._discarded_on_failure():
            fingerprints = {name: files.fingerprint(self._folder / name) for name in CONTENTS}
            for path in needs:
                with suppress(FileNotFoundError):
                    files.flush(path)
            for name in CONTENTS:
                files.flush(self._folder / name)
            manifest = {"info": self._info, "files": fingerprints}
            files.write_document(self._folder / MANIFEST, "checkpoint", manifest)
            check()
            try:
                if self.path.exists():
                    self.path.rename(_aside(self.path, "replaced"))
                self._folder.rename(self.path)
                files.flush(self.path.parent)
            finally:
                _finish_replacing(self.path)
        return Checkpoint(self.path, decode(self._info), fingerprints)

    @contextmanager
    def _discarded_on_failure(self) -> Iterator[None]:
        with files.reporting("write the checkpoint", self.path):
            try:
                yield
            except BaseException:
                with suppress(OSError):  # The first failure is the one to report.
                    _discard(self._folder)
                raise


class _TensorTable:
    """The tensors of a state, each kept once, less those that the weights file has."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._known = {identity(tensor): [WEIGHTS, key] for key, tensor in weights.items()}

    def store(self, tensor: Tensor) -> list[str]:
        view = identity(tensor)
        if view not in self._known or not tensor.numel():  # Empty ones have no address.
            key = str(len(self.tensors))
            self.tensors[key] = tensor
            self._known[view] = [STATE_TENSORS, key]
        return self._known[view]


def remove_checkpoint(path: Path) -> None:
    """Remove a checkpoint in one stroke. Other people's files in its folder stay where they are."""
    _finish_removing(path.rename(_aside(path, "removed")))


def sweep(folder: Path) -> None:
    """Clear up after a writer that was killed while it wrote or removed checkpoints in `folder`."""
    for partial in files.partial_paths(folder):
        _discard(partial)
    for removed in folder.glob(".*-step-*.removed"):
        _finish_removing(removed)


def _aside(path: Path, reason: str) -> Path:
    return path.with_name(f".{path.name}.{reason}")


def _make_way(path: Path) -> None:
    files.make_folder(path.parent)
    _finish_replacing(path)
    if path.exists() and Path.cwd().is_relative_to(path):
        raise RunError(f"{path} holds the working directory. Give the checkpoint its own folder.")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        try:
            read_checkpoint(path)
        except RunError as error:
            raise RunError(
                f"{path} exists and is not a checkpoint that can be replaced. {error} "
                "Save under another name."
            ) from error
    for partial in files.partial_paths(path.parent, path.name):
        _discard(partial)


def _finish_replacing(path: Path) -> None:
    """Put the old checkpoint back if the new one never arrived; otherwise drop it."""
    old = _aside(path, "replaced")
    if not old.exists():
        return
    if not path.exists():
        old.rename(path)
        return
    _delete_own_files(old)
    for other in _others(old):
        other.rename(path / other.name)
    if any(old.iterdir()):  # Its name is needed again.
        old = old.rename(files.partial_path(path))
    _discard(old)


def _finish_removing(removed: Path) -> None:
    _delete_own_files(removed)
    if _others(removed):
        removed.rename(removed.with_name(removed.stem.removeprefix(".")))
    else:
        _discard(removed)


def _discard(partial: Path) -> None:
    _delete_own_files(partial)
    if not any(partial.glob(".nfs*")):  # Otherwise a later sweep removes it.
        partial.rmdir()


def _others(folder: Path) -> list[Path]:
    """List a folder, less the deleted files that NFS keeps while a reader has them open."""
    return [path for path in folder.iterdir() if not path.name.startswith(".nfs")]


def _delete_own_files(folder: Path) -> None:
    for path in (*(folder / name for name in OWN_FILES), *files.partial_paths(folder, MANIFEST)):
        path.unlink(missing_ok=True)
