"""Write a remote run: it goes to the local cache first, and a thread uploads it from there.

Training never waits for that thread. It works in rounds, each of which uploads what the cache
held when the round began. A checkpoint that retention removes before its round is never sent, so
on a slow link neither the queue nor the cache grows.
"""

import shutil
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.checkpoint import files
from treadle.checkpoint.files import RUN_FILE
from treadle.checkpoint.format.checkpoint import MANIFEST
from treadle.checkpoint.storage.bucket import Bucket
from treadle.checkpoint.storage.cache import Cache, Ledger, is_manifest, stamp
from treadle.checkpoint.storage.claim import Claim, outwait
from treadle.checkpoint.storage.lock import in_use
from treadle.checkpoint.storage.remote import PRIVATE, delete_checkpoint
from treadle.errors import RunError

# Between checkpoints, how often the history and the loggers' files are uploaded.
ROUND_SECONDS = 15.0


class Mirror(Cache):
    """The storage of a `Run` at a URL."""

    def __init__(self, bucket: Bucket, root: Path | None = None) -> None:
        super().__init__(bucket, root)
        self._outbox = self.root / PRIVATE / "outbox"
        self._claim: Claim | None = None
        self._ledger = Ledger()
        self._failure: RunError | None = None
        self._flushed = True  # Whether nothing has been published since the last `flush`.
        self._thread: threading.Thread | None = None
        self._due = threading.Event()
        self._one_round = threading.Lock()
        self._changing = threading.Lock()  # Held while the set of checkpoints changes, or is read.

    def __reduce__(self) -> tuple[Any, ...]:
        return Mirror, (self.bucket, self.root)

    def open(self) -> None:
        previous = self._refresh(locked=True)
        if previous is not None and not self._leads():  # Otherwise the local lock has told.
            outwait(self.bucket, previous)
            if self._refresh(locked=True) != previous:  # It may have saved meanwhile.
                raise in_use(self.bucket.location)
        self._ledger, claim = self._read_ledger(), Claim(self.bucket, previous)
        own = [name for name in self._ledger.claims if name == previous]
        self._ledger.claims, self._ledger.follows = [*own, claim.name], None
        self._write_ledger(self._ledger)
        claim.acquire()
        self._claim, self._failure, self._flushed = claim, None, True
        self._sweep()
        if self._unsent():  # Ranks on other hosts are about to read them.
            self.flush()
        self._thread = threading.Thread(target=self._work, name="treadle-upload", daemon=True)
        with suppress(RuntimeError):  # Python is exiting, and starts no more threads.
            self._thread.start()

    def close(self) -> None:
        claim, self._claim, self._thread = self._claim, None, None
        self._due.set()
        if claim is None:  # This is not rank 0.
            if not self._leads():
                self._evict()
        elif self._flushed:
            with self._one_round:
                claim.release(tell=True)
                self._evict()
        else:  # The store is out of reach, or the user will not wait.
            claim.release(tell=False)

    def flush(self) -> None:
        self._flushed = False
        self._round()
        self.check()
        self._flushed = True

    def check(self) -> None:
        if self._failure is not None:
            raise RunError(
                f"{self._failure} Nothing is lost: the local copy is in {self.root}. Unless the "
                "run continues elsewhere first, resuming it on this machine uploads the rest."
            )

    def send(self, path: Path, final: Path) -> None:
        try:
            self.bucket.upload(path, self.name(final))
        except RunError as error:
            raise RunError(
                f"{error} This rank's part of the checkpoint stays in {path.parent}. A resume "
                "continues from the checkpoint before it."
            ) from None
        path.unlink()

    def publish(self, draft: Path, final: Path) -> None:
        with self._changing:
            super().publish(draft, final)
            self._removed.discard(self.name(final))
            self._flushed = False
        self._due.set()

    def remove(self, folder: Path, aside: Path) -> None:
        with self._changing:
            super().remove(folder, aside)
            if aside.suffix != ".damaged":  # The store's copy may be sound.
                self._removed.add(self.name(folder))
        self._due.set()

    def _sweep(self) -> None:
        """Remove what killed writers left: downloads, and checkpoints without a manifest."""
        for path in (self.root / PRIVATE).glob("*.partial"):
            path.unlink(missing_ok=True)
        stored = self.bucket.files()
        for folder in {"/".join(name.split("/")[:2]) for name in stored}:
            manifest = f"{folder}/{MANIFEST}"
            is_draft = folder.endswith(".partial") and is_manifest(
                f"{folder.replace('/.', '/').rsplit('.', 2)[0]}/{MANIFEST}"
            )
            whole = manifest in stored or (self.root / manifest).exists()
            if is_draft or (is_manifest(manifest) and not whole):
                delete_checkpoint(self.bucket, folder)

    def _unsent(self) -> list[str]:
        stamps = self._ledger.stamps
        return [name for name in self._manifests() if stamps.get(name) != stamp(self.root / name)]

    def _work(self) -> None:
        while self._thread is threading.current_thread():
            self._due.wait(ROUND_SECONDS)
            self._due.clear()
            self._round()

    def _round(self) -> None:
        with self._one_round:
            if (claim := self._claim) is None:
                return
            try:
                with files.reporting("upload from", self.root):
                    try:
                        self._upload(claim)
                    finally:
                        shutil.rmtree(self._outbox, ignore_errors=True)
                self._failure = None
            except RunError as error:
                self._failure = error

    def _upload(self, claim: Claim) -> None:
        stamps = self._ledger.stamps
        shutil.rmtree(self._outbox, ignore_errors=True)
        self._outbox.mkdir()
        with self._changing:
            removed = sorted(self._removed)  # Checkpoints, then the frozen weights that they use.
            unsent = {name: stamp(self.root / name) for name in self._unsent()}
            for name in unsent:  # Links keep the files, should retention remove them meanwhile.
                source, held = (self.root / name).parent, (self._outbox / name).parent
                shutil.copytree(source, held, copy_function=_link)
        loose = self._hold_loose_files()  # After the checkpoints, whose history they must have.
        discarded = RUN_FILE in stamps and not (self.root / RUN_FILE).exists()
        if not (loose or unsent or removed or discarded):
            return

        claim.check()
        for name, held_at in loose.items():
            self.bucket.upload(self._outbox / name, name)
            stamps[name] = held_at
        if discarded:
            self.bucket.delete(RUN_FILE)
            del stamps[RUN_FILE]
        for name, held_at in unsent.items():
            if self._upload_checkpoint(name, claim):
                stamps[name] = held_at
                self._write_ledger(self._ledger)
            else:
                removed = []
        for folder in removed:  # Only now are those that replace them whole.
            delete_checkpoint(self.bucket, folder)
            self._removed.discard(folder)
            stamps.pop(f"{folder}/{MANIFEST}", None)
        self._write_ledger(self._ledger)

    def _hold_loose_files(self) -> dict[str, list[int]]:
        """Copy the changed files to the outbox, as they may grow, and return their stamps."""
        held = {}
        for name in reversed(self._loose_files()):  # The log, before the rows that it names.
            with suppress(FileNotFoundError):  # It was a temporary file.
                if (found := stamp(self.root / name)) != self._ledger.stamps.get(name):
                    (self._outbox / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(self.root / name, self._outbox / name)
                    held[name] = found
        return dict(reversed(held.items()))

    def _upload_checkpoint(self, manifest: str, claim: Claim) -> bool:
        """Upload a checkpoint, with its manifest last. Return `False` if it is damaged."""
        folder = manifest.rpartition("/")[0]
        try:
            listed = files.read_document(self._outbox / manifest, "checkpoint")["files"]
        except files.DamagedError:
            return False
        names = {f"{folder}/{name}" for name in listed}
        elsewhere = {name for name in names if not (self._outbox / name).exists()}
        if elsewhere and not elsewhere <= self.bucket.files(folder).keys():  # Other hosts' shards.
            return False
        for name in sorted(names - elsewhere):
            self.bucket.upload(self._outbox / name, name)
        claim.check()
        self.bucket.upload(self._outbox / manifest, manifest)
        return True


def _link(source: str, target: str) -> None:
    try:
        Path(target).hardlink_to(source)
    except OSError:  # The file system has no hard links.
        shutil.copyfile(source, target)
