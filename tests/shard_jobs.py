"""What the ranks run for `checkpoint/format/test_shards.py`."""

import errno
import warnings

import pytest
import torch.distributed as dist
from jobs import assert_close, fitted, make, place, rows, weights
from torch.distributed.tensor import DTensor

import treadle as td
from treadle.checkpoint.format import shards


def train(kind, folder, epochs):
    callbacks = [td.EMA(0.5), td.KeepBest()]
    trainer = make(kind, callbacks=callbacks, run=td.Run(folder, resume=True))
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        patch.delattr(DTensor, "full_tensor")  # Nothing may be gathered.
        trainer.fit(rows(), rows(7, 2), epochs=epochs, batch_size=8, progress=False)
        trainer.reset(trainer.snapshot())
    return trainer


def one_epoch(kind, folder):
    with pytest.MonkeyPatch.context() as patch:  # As if the model were large.
        patch.setattr(shards, "COPIED_BYTES", 0)
        patch.setattr(shards, "LEAST_FILE_BYTES", 200)
        return weights(train(kind, folder, 1))


def three_epochs(kind, folder):
    return weights(train(kind, folder, 3))


def saved_by_hand(kind, folder):
    trainer = make(kind)
    fitted(trainer, rows(), epochs=1)
    names = "saved", "saved.pt", "saved.safetensors"
    for name in (*names, "saved"):
        trainer.save(folder / name)
    (folder / f"taken-{place()[0]}").touch()
    dist.barrier()
    for name in ("taken-0", "taken-0/a.safetensors"):
        with pytest.raises(td.RunError, match="taken-0"):
            trainer.save(folder / name)
    before, wanted = weights(trainer), fitted(trainer, rows(), epochs=1)
    for name in names:
        (other := make(kind)).load(folder / name)
        assert_close(weights(other), before, 0)
        if name != "saved.safetensors":
            assert_close(fitted(other, rows(), epochs=1), wanted, 0)
    return before


def one_disk_fills(kind, folder):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    class Fill(td.Callback):
        def after_checkpoint(self, trainer):
            if trainer.state.step == 2 and trainer.rank == 1:
                patch.setattr(shards.ShardWriter, "finish", full)

    def trainer(*callbacks):
        return make(kind, run=td.Run(folder, resume=True, save_every=1), callbacks=callbacks)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(td.RunError, match="No space left"):
        fitted(trainer(Fill()), rows(), batch_size=6)
    dist.barrier()
    assert [each.info["step"] for each in td.Run.open(folder).checkpoints] == [1, 2]
    assert not list(folder.glob("checkpoints/.*"))
    dist.barrier()
    assert_close(*(fitted(each, rows(), batch_size=6) for each in (trainer(), make(kind))), 0)


def resumes_format_1(kind, folder):
    from fixtures import make_runs_0_2_0 as runs

    found = (runs.fit(runs.trainer("two_ranks", each)) for each in (folder, None))
    assert_close(*map(weights, found), 1e-5)
