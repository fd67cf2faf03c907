"""Durable writes, and the checksummed JSON documents that describe runs and checkpoints."""

import errno
import glob
import json
import os
import secrets
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.errors import RunError
from treadle.paths import as_path as as_path

FORMAT_VERSION = 2
RUN_FILE = "run.json"
# How a file system says that it lacks an operation.
UNSUPPORTED = errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP

PathLike = str | os.PathLike[str]


class DamagedError(RunError):
    """A file is missing, or is not what was written."""


@contextmanager
def reporting(verb: str, path: Path) -> Iterator[None]:
    """Turn a failure of the file system into a `RunError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Could not {verb} {path}: {error}.") from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Like `reporting`, with a missing file counted as damage."""
    with reporting("read", path):
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):  # Another host removed it.
                raise
            raise DamagedError(f"{path} is missing.") from None


def flush(path: Path) -> None:
    """Wait until a file's contents, or a folder's list of names, are on the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def rename(path: Path, new: Path) -> None:
    """Rename a file or a folder, atomically and durably."""
    path.replace(new)
    flush(new.parent)


def make_folder(path: Path) -> None:
    """Create a folder and its parents, durably."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        flush(path.parent)


def create_folder(path: Path) -> bool:
    """Make a new folder, atomically. Return whether it was this call that made it."""
    make_folder(path.parent)
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True


def partial_path(path: Path) -> Path:
    """Return a fresh hidden name under which `path` is written until it is whole."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden file to write, which then durably takes the place of `path`."""
    partial = partial_path(path)
    with reporting("write", path):
        make_folder(path.parent)
        try:
            yield partial
            flush(partial)
            rename(partial, path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def adding_to(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder to write in, whose files then replace their namesakes in `folder`."""
    with reporting("write", folder):
        make_folder(folder)
        with tempfile.TemporaryDirectory(".partial", ".", folder) as draft:
            yield Path(draft)
            # In this order, a file comes after any whose name extends its own.
            for written in sorted(filter(Path.is_file, Path(draft).rglob("*")), reverse=True):
                place = folder / written.relative_to(draft)
                make_folder(place.parent)
                flush(written)
                rename(written, place)


def partial_paths(folder: Path, name: str | None = None) -> list[Path]:
    """List what killed writers of `name`, or of anything, left in `folder`."""
    return list(folder.glob(f".{glob.escape(name) if name else '*'}.{'[0-9a-f]' * 8}.partial"))


def fingerprint(path: Path) -> dict[str, int]:
    """Return a file's length and CRC-32, reading it piece by piece."""
    length = checksum = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 22):
            length += len(piece)
            checksum = zlib.crc32(piece, checksum)
    return {"bytes": length, "crc32": checksum}


def seal(fields: dict[str, Any], indent: int | None = None) -> bytes:
    """Return `fields` as a JSON object that opens with the checksum of the rest of its own text.

    >>> seal({"a": 1})
    b'{"crc32": "ad9a3735", "a": 1}\\n'
    """
    rest = json.dumps(fields, indent=indent, allow_nan=False)[1:].encode() + b"\n"
    return _opening(rest) + rest


def is_sealed(text: bytes) -> bool:
    """Return whether `text` is, to the byte, something that `seal` returned."""
    return text.startswith(_opening(text[len(_opening(b"")) :]))


def _opening(rest: bytes) -> bytes:
    return b'{"crc32": "%08x", ' % zlib.crc32(rest)


def write_document(
    path: Path, kind: str, fields: dict[str, Any], publish: Callable[[Path, Path], None] = rename
) -> None:
    """Write a sealed, versioned document so that `path` is always the old one or the new one."""
    partial = partial_path(path)
    header = {"format": f"treadle {kind}", "version": FORMAT_VERSION}
    try:
        partial.write_bytes(seal(header | fields, indent=1))
        flush(partial)
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def read_document(path: Path, kind: str) -> dict[str, Any]:
    """Read what `write_document` wrote, refusing a damaged, foreign or newer file."""
    with reading(path):
        text = path.read_bytes()
    try:
        document = json.loads(text)
        found, version = document["format"], int(document["version"])
    except (ValueError, KeyError, TypeError, OverflowError):
        found = None
    if found != f"treadle {kind}":
        raise DamagedError(f"{path} is damaged, or is not from a treadle {kind}.")
    newer = f"in format {version}, newer than this treadle's {FORMAT_VERSION}. Upgrade treadle."
    if not is_sealed(text):
        cause = f", or {newer}" if version > FORMAT_VERSION else ": its checksum does not match."
        raise DamagedError(f"{path} is damaged{cause}")
    if version > FORMAT_VERSION:
        raise RunError(f"{path} is {newer}")
    return document
