"""What the ranks run for `checkpoint/storage/test_mirror.py`. They all see the store."""

import pytest
from jobs import assert_close, fitted, make, network, place, rows, weights

import treadle as td
from treadle.checkpoint.format import layout
from treadle.checkpoint.storage.bucket import Bucket


def _trainer(kind, **arguments):
    model = network()
    model[0].requires_grad_(False)
    return make(kind, model, **arguments)


def _train(kind, run, epochs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "LEAST_FROZEN_BYTES", 1)
        trainer = _trainer(kind, run=td.Run(run, resume=True))
        trainer.fit(rows(), rows(7, 2), epochs=epochs, batch_size=8, progress=False)
    return trainer


def on_hosts(kind, folder):
    """Train, resume and save with a cache for each rank, then with one for all."""
    store, rank = f"local://{folder}/store", place()[0]
    unbroken = _train(kind, folder / "unbroken", 3)
    best = unbroken.predict(rows()[0], at="best")
    with pytest.MonkeyPatch.context() as patch:
        for epochs, cache in ((1, f"first-{rank}"), (2, "shared"), (3, f"first-{1 - rank}")):
            patch.setenv("TREADLE_CACHE", str(folder / cache))
            trainer = _train(kind, f"{store}/run", epochs)
        assert_close(weights(trainer), weights(unbroken), 0)
        assert trainer.history.rows[0]["train_loss"] == unbroken.history.rows[0]["train_loss"]
        assert_close(trainer.predict(rows()[0], at="best"), best, 0)

        for _ in range(2):
            trainer.save(f"{store}/saved")
        (other := _trainer(kind)).load(f"{store}/saved")
        assert_close(fitted(other, rows(), epochs=1), fitted(unbroken, rows(), epochs=1), 0)

        if kind == "fsdp":
            if rank == 1:
                patch.setattr(Bucket, "upload", _cut_off)
            with pytest.raises(td.RunError, match="link is down"):
                _train(kind, f"{store}/run", 4)
    return weights(trainer)


def _cut_off(*_):
    raise td.RunError("The link is down.")
