"""The interface behind which a run is stored."""

from pathlib import Path

from treadle.checkpoint import files


class Storage:
    """Makes a run's files durable, and gets them back. This one is the file system itself.

    Files are always written and read in a local folder. A subclass for a remote target extends
    each method to mirror that folder. A checkpoint's files are `put` before its manifest is
    published, so a checkpoint that has a manifest is complete. Writes come from a background
    thread, and an `OSError` reaches the user as a `RunError`.
    """

    def list(self, folder: Path) -> list[Path]:
        """Return the entries of a folder: none, if it does not exist."""
        return [*folder.iterdir()] if folder.is_dir() else []

    def fetch(self, path: Path) -> Path:
        """Return `path`, having copied the stored file there if there is one and no local one."""
        return path

    def claim(self, folder: Path) -> bool:
        """Make a new folder, atomically. Return whether it was this call that made it."""
        files.make_folder(folder.parent)
        try:
            folder.mkdir()
        except FileExistsError:
            return False
        return True

    def put(self, path: Path, final: Path) -> None:
        """Store the file that is now at `path` durably. It will be asked for as `final`."""
        files.flush(path)

    def publish(self, draft: Path, final: Path) -> None:
        """Give a complete file or checkpoint folder its final name, atomically and durably.

        A remote target uploads the file, or the folder's manifest.
        """
        files.rename(draft, final)

    def remove(self, folder: Path, aside: Path) -> None:
        """Take a checkpoint out of the run, atomically. Its local files move to `aside`.

        A remote target deletes the manifest first.
        """
        folder.rename(aside)


LOCAL = Storage()
