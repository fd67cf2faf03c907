"""The local copy of a remote run, and whether it can be trusted.

A cache *leads* while the store's latest claim is one that was made from it: nothing else has
written since, so it holds all that the store does, and perhaps more. Any other cache *follows*
one claim, and is emptied when the store has another.
"""

import json
import secrets
import shutil
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from treadle.checkpoint import files
from treadle.checkpoint.backend import Storage
from treadle.checkpoint.files import RUN_FILE
from treadle.checkpoint.format.checkpoint import MANIFEST
from treadle.checkpoint.format.layout import FROZEN
from treadle.checkpoint.storage import lock
from treadle.checkpoint.storage.bucket import Bucket
from treadle.checkpoint.storage.claim import claims
from treadle.checkpoint.storage.remote import (
    CHANGING,
    PRIVATE,
    RemoteStorage,
    cache_folder,
    folder_name,
    make_private,
)
from treadle.checkpoint.storage.retention import CHECKPOINTS, FOLDER_NAME, FROZEN_NAME
from treadle.errors import TreadleWarning

# Models that a user has stored beside a run, which no resume needs.
MODEL_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar", ".onnx", ".pt2")


@dataclass
class Ledger:
    """What a cache knows of its store.

    Attributes:
        claims: The claims under which it leads: the latest, and one that is being made.
        follows: Otherwise, the claim that its files are from.
        stamps: The size and time of each local file, as of its upload or download.
        versions: The store's version of each file that was downloaded.
    """

    claims: list[str] = field(default_factory=list)
    follows: str | None = None
    stamps: dict[str, list[int]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)


class Cache(RemoteStorage):
    """A remote run as a local folder, whose checkpoints' tensors are downloaded when needed."""

    def __init__(self, bucket: Bucket, root: Path | None = None) -> None:
        super().__init__(bucket, root or cache_folder() / folder_name(bucket))
        self._ledger_path = self.root / PRIVATE / "ledger.json"
        self._removed: set[str] = set()  # Checkpoints that are gone here, but not yet there.

    def _leads(self) -> bool:
        return bool(self._read_ledger().claims)

    def _manifests(self) -> Iterator[str]:
        """Yield the names of the local manifests, oldest first and after the frozen weights'."""
        for folder in (FROZEN, CHECKPOINTS):
            found = (self.name(path) for path in (self.root / folder).glob(f"*/{MANIFEST}"))
            yield from sorted(filter(is_manifest, found))

    def _loose_files(self) -> list[str]:
        """List the local files outside checkpoints, in the order in which to upload them."""
        tops = (path for path in self.root.iterdir() if _is_loose(path.name))
        paths = (path for top in tops if not top.is_symlink() for path in (top, *top.rglob("*")))
        plain = (path for path in paths if path.is_file() and not path.is_symlink())
        names = (path.relative_to(self.root).as_posix() for path in plain)
        # The log names rows in the steps file, so it goes after that.
        return sorted(filter(_is_loose, names), key=lambda n: (n != RUN_FILE, n == CHANGING[1]))

    def list(self, folder: Path) -> list[Path]:
        return Storage.list(self, folder) if self._leads() else super().list(folder)

    def fetch(self, path: Path) -> Path:
        name = self.name(path)
        if (name in CHANGING or path.name == MANIFEST) and self._leads():
            return path
        return super().fetch(path)

    def download(self, name: str) -> bool:
        if found := super().download(name):  # A power cut must not leave a torn copy to trust.
            with files.reporting("write", self.root / name):
                files.flush(self.root / name)
        return found

    def refresh(self) -> None:
        self._refresh(locked=False)

    def _refresh(self, *, locked: bool) -> str | None:
        """Bring the cache in line with the store, and return the store's latest claim.

        Args:
            locked: Whether the caller holds the folder's lock.
        """
        from filelock import FileLock
        from fsspec.utils import tokenize

        make_private(self.root)
        with files.reporting("update", self.root), FileLock(self.root / ".treadle.refresh"):
            ledger, stored = self._read_ledger(), self.bucket.files()
            latest = next(reversed(claims(stored)), None)
            emptied = RUN_FILE in ledger.stamps and RUN_FILE not in stored
            source = latest or tokenize(stored)  # A run that was copied there has no claim.
            leads = latest in ledger.claims and not emptied
            if not locked and ledger.claims and (leads or lock.is_locked(self.root)):
                return latest  # A writer on this host may be at work.
            if not leads and (ledger.follows != source or emptied):
                self._empty(ledger)
                ledger = Ledger(follows=source)
            self._pull(ledger, stored, leads)
            self._write_ledger(ledger)
        return latest

    def _pull(self, ledger: Ledger, stored: dict[str, str], leads: bool) -> None:
        """Download the manifests, the history and the loggers' files."""
        for name in self._manifests():
            if name not in stored and (name in ledger.stamps or not leads):
                shutil.rmtree((self.root / name).parent)
        nested = tuple(n.removesuffix(RUN_FILE) for n in stored if n.endswith(f"/{RUN_FILE}"))
        for name in sorted(stored):
            path = self.root / name
            if is_manifest(name):
                damaged = path.parent.with_suffix(".damaged").exists()
                wanted = not damaged and name.rpartition("/")[0] not in self._removed
            else:
                other = name.endswith(MODEL_SUFFIXES) or name.startswith(nested)
                wanted = name in CHANGING or (RUN_FILE in stored and _is_loose(name) and not other)
            outdated = not leads and ledger.versions.get(name) != stored[name]
            # A store can have both `a` and `a/b`.
            blocked = path.is_dir() or any(parent.is_file() for parent in path.parents)
            if wanted and not blocked and (outdated or not path.exists()) and self.download(name):
                ledger.stamps[name], ledger.versions[name] = stamp(path), stored[name]

    def _empty(self, ledger: Ledger) -> None:
        """Delete the cache's files, or move them aside if any of them was never uploaded."""
        names = [name for name in self._loose_files() if name not in CHANGING]
        names += self._manifests() if ledger.claims else []
        unsent = [name for name in names if ledger.stamps.get(name) != stamp(self.root / name)]
        aside = self.root.with_name(f"{self.root.name}.unsent-{secrets.token_hex(4)}")
        aside.mkdir(0o700)
        for path in self.root.iterdir():
            if not path.name.startswith(PRIVATE):
                path.rename(aside / path.name)
        self._removed.clear()
        if not unsent:
            shutil.rmtree(aside)
            return
        warnings.warn(
            f"{self.bucket.location} has changed since this machine wrote to it, and is used as "
            f"it is now. Local files that were never uploaded, such as {unsent[-1]}, have moved to "
            f"{aside}. Delete that folder unless you need them.",
            TreadleWarning,
            stacklevel=2,
        )

    def _evict(self) -> None:
        """Free the disk of the tensors that the store has."""
        ledger = self._read_ledger()
        for name in self._manifests():
            if not ledger.claims or ledger.stamps.get(name) == stamp(self.root / name):
                for path in (self.root / name).parent.rglob("*.safetensors"):
                    with suppress(OSError):  # Windows keeps a file that is memory-mapped.
                        path.unlink()

    def _read_ledger(self) -> Ledger:
        try:
            return Ledger(**json.loads(self._ledger_path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return Ledger()

    def _write_ledger(self, ledger: Ledger) -> None:
        with files.replacing(self._ledger_path) as partial:
            partial.write_text(json.dumps(asdict(ledger)))


def stamp(path: Path) -> list[int]:
    """Return what changes whenever a local file does."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def is_manifest(name: str) -> bool:
    """Return whether this is the manifest of one of a run's checkpoints, or of frozen weights."""
    parts = name.split("/")
    pattern = {CHECKPOINTS: FOLDER_NAME, FROZEN: FROZEN_NAME}.get(parts[0])
    if pattern is None or parts[2:] != [MANIFEST]:
        return False
    return pattern.fullmatch(parts[1]) is not None and not parts[1].endswith(".damaged")


def _is_loose(name: str) -> bool:
    parts = name.split("/")
    return parts[0] not in (CHECKPOINTS, FROZEN) and not any(p.startswith(".") for p in parts)
