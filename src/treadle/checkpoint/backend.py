"""The interface behind which a run is stored."""

from pathlib import Path

from treadle.checkpoint import files
from treadle.errors import RunError


class Storage:
    """Makes a run's files durable, and gets them back. This one is the file system itself.

    Files are always written and read in a local folder. The subclasses in `storage/` mirror that
    folder at a URL. Writes come from a background thread, and an `OSError` reaches the user as a
    `RunError`.
    """

    def list(self, folder: Path) -> list[Path]:
        """Return the entries of a folder: none, if it does not exist."""
        return [*folder.iterdir()] if folder.is_dir() else []

    def fetch(self, path: Path) -> Path:
        """Return `path`, having copied the stored file there if there is one and no local one."""
        return path

    def locate(self, path: Path) -> str:
        """Return what to call `path` in a message."""
        return str(path)

    def publish(self, draft: Path, final: Path) -> None:
        """Give a complete file or checkpoint folder its final name, atomically and durably."""
        files.rename(draft, final)

    def remove(self, folder: Path, aside: Path) -> None:
        """Take a checkpoint out of the run, atomically. Its local files move to `aside`."""
        folder.rename(aside)

    # The writer's life

    def refresh(self) -> None:
        """Bring the local folder in line with what is stored, before a trainer reads it."""

    def open(self) -> None:
        """Become the run's one writer. Rank 0 calls it, with the local folder's lock."""

    def check(self) -> None:
        """Raise if storing in the background has failed."""

    def flush(self) -> None:
        """Wait until all that was published is stored, or raise."""

    def close(self) -> None:
        """Stop being the writer."""

    # Ranks that do not share rank 0's disk

    def here(self, path: Path) -> Path:
        """Return this rank's path for one of rank 0's."""
        return path

    def join(self, draft: Path) -> None:
        """Make this rank a folder for its shards, as it cannot see the one that rank 0 has made."""
        raise RunError(
            f"A rank cannot see {draft}, which rank 0 has made. Each rank writes its own shards, "
            "so save to a file system that all hosts share, or to a URL."
        )

    def send(self, path: Path, final: Path) -> None:
        """After `join`: store the file that is now at `path`. It will be asked for as `final`."""

    def take(self, receipt: Path) -> None:
        """On rank 0: move a file that another rank has sent to the local folder, if it has come."""


LOCAL = Storage()
