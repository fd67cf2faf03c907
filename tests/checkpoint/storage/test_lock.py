"""One writer at a time, on file systems whose locks and flushes are simulated."""

import errno
import os
import stat
import threading

import pytest
import runs_by_trainer as runs
import toys

import treadle as td
from treadle.checkpoint.format.writer import remove_checkpoint, sweep
from treadle.checkpoint.storage import lock
from treadle.checkpoint.storage.lock import WriterLock

fcntl = pytest.importorskip("fcntl")
pytestmark = pytest.mark.filterwarnings("error::treadle.TreadleWarning")


def failing(code):
    def call(*arguments):
        raise OSError(code, os.strerror(code))

    return call


FLOCKS = {
    "Lustre without flock": failing(errno.ENOSYS),
    "NFS without lockd": failing(errno.ENOLCK),
    "CIFS": failing(errno.EOPNOTSUPP),
    "one lock on each host": lambda *arguments: None,
    "shared": fcntl.flock,
}


@pytest.fixture(params=FLOCKS)
def on_host(request, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", FLOCKS[request.param])
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.05)
    return lambda name: monkeypatch.setattr("socket.gethostname", lambda: name)


def fit(path, *callbacks):
    trainer = runs.trainer(path, run={"save_every": 2})
    toys.fit(trainer, toys.classes(), steps=7, batch_size=4, callbacks=callbacks)
    return trainer


def test_a_living_writer_on_another_host_keeps_the_folder(tmp_path, on_host, monkeypatch):
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 60)
    on_host("first")
    (first := WriterLock(tmp_path)).acquire()
    on_host("second")
    with pytest.raises(td.RunError, match="in use by another"):
        fit(tmp_path)
    first.check()
    first.release()
    assert fit(tmp_path).state.step == 7
    assert not list(tmp_path.glob("*.writer"))


def test_a_silent_writer_is_replaced_and_writes_no_more(tmp_path, on_host, monkeypatch):
    beat, later = lock._beat, {}

    def requeue():
        suspended._store.checkpointer.flush()
        monkeypatch.setattr(lock, "_beat", beat)
        on_host("second")
        # filelock takes a second lock from one thread for a deadlock.
        thread = threading.Thread(target=lambda: later.update(trainer=fit(tmp_path)))
        thread.start()
        thread.join()
        later["files"] = runs.contents(tmp_path)

    on_host("first")
    monkeypatch.setattr(lock, "_beat", lambda *arguments: None)
    suspended = runs.trainer(tmp_path, run={"save_every": 2})
    with pytest.raises(td.RunError, match="taken over by another process"):
        toys.fit(
            suspended, toys.classes(), steps=7, batch_size=4, callbacks=[runs.at_step(5, requeue)]
        )
    assert runs.outcome(later["trainer"]) == runs.outcome(fit(None))
    assert runs.contents(tmp_path) == later["files"]


def test_a_folder_that_cannot_be_flushed_is_written(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    fit(tmp_path / "run").save(tmp_path / "saved.pt")
    assert runs.steps_saved(tmp_path / "run") == [6, 7]


def test_a_checkpoint_that_is_open_over_nfs_is_removed_later(tmp_path):
    oldest = td.Run.open(fit(tmp_path).run_folder).checkpoints[0].path
    (oldest / ".nfs0001").touch()
    remove_checkpoint(oldest)
    assert not oldest.exists()
    next(oldest.parent.glob(".*/.nfs0001")).unlink()
    sweep(oldest.parent)
    assert len(list(oldest.parent.iterdir())) == 1
