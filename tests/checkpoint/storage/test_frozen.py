"""A run stores frozen and tied weights once."""

import shutil

import pytest
import runs_by_trainer as runs
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import treadle as td

DATA = torch.arange(12) % 7, torch.arange(12) % 5
TABLE_BYTES = 4 * 2000 * 16


def model(frozen=True):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(2000, 16), nn.Linear(16, 16), nn.Linear(16, 2000, bias=False))
    net[2].weight = net[0].weight.requires_grad_(not frozen)
    return net


def train(path, epochs, *callbacks, net=None):
    run = path and td.Run(path, resume=True, save_every="epoch")
    trainer = td.Trainer(
        net or model(), F.cross_entropy, optimizer="sgd", lr=0.1, seed=0, device="cpu", run=run
    )
    trainer.fit(DATA, DATA, epochs=epochs, callbacks=callbacks, progress=False)
    return trainer


def tensor_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


def loaded(source):
    td.load_weights(net := model(), source)
    return net.state_dict()


def test_the_base_is_stored_once_and_the_run_is_whole_by_itself(tmp_path):
    train(tmp_path / "run", 3, td.KeepBest(), td.EMA(0.5))
    assert len(td.Run.open(tmp_path / "run").checkpoints) > 1
    assert TABLE_BYTES < tensor_bytes(tmp_path / "run") < 1.5 * TABLE_BYTES
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    (base,) = (moved / "frozen").iterdir()
    written = (base / "model.safetensors").stat().st_mtime_ns
    resumed, unbroken = (train(path, 5, td.KeepBest(), td.EMA(0.5)) for path in (moved, None))
    assert runs.outcome(resumed) == runs.outcome(unbroken)
    assert (base / "model.safetensors").stat().st_mtime_ns == written


def test_tied_weights_are_stored_once_in_a_run_and_under_each_key_by_hand(tmp_path):
    trainer = train(tmp_path / "run", 1, net=model(frozen=False))
    assert tensor_bytes(td.Run.open(tmp_path / "run").checkpoint().path) < 1.1 * TABLE_BYTES
    assert runs.same(loaded(tmp_path / "run"), trainer.model.state_dict())
    trainer.freeze("0")
    saved = load_file(trainer.save(tmp_path / "saved") / "model.safetensors")
    assert runs.same(saved, trainer.model.state_dict())


def test_a_frozen_weight_that_changes_is_stored_again_and_the_unused_copy_goes(tmp_path):
    class Nudge(td.Callback):
        def after_epoch(self, trainer):
            trainer.model[0].weight.data[1999, 0] += 1  # No version counter sees this.
            states[trainer.state.step] = {
                k: v.clone() for k, v in trainer.model.state_dict().items()
            }

    states = {}
    train(tmp_path, 5, Nudge())
    checkpoints = td.Run.open(tmp_path).checkpoints
    assert all(runs.same(loaded(each), states[each.info["step"]]) for each in checkpoints)
    assert len(list((tmp_path / "frozen").iterdir())) == len({c.info["step"] for c in checkpoints})


def test_a_damaged_or_absent_base_is_named(tmp_path):
    train(tmp_path / "run", 1)
    alone = shutil.copytree(td.Run.open(tmp_path / "run").checkpoint().path, tmp_path / "a/b/c")
    with pytest.raises(td.RunError, match=r"frozen weights of c.*Copy the whole run"):
        loaded(alone)
    (file,) = tmp_path.glob("run/frozen/*/model.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(td.RunError, match=r"frozen.*model\.safetensors is damaged"):
        train(tmp_path / "run", 2)


def test_a_base_that_is_deleted_during_a_fit_is_written_again(tmp_path):
    def delete():
        newest = td.Run.open(tmp_path).checkpoint()
        shutil.rmtree(tmp_path / "frozen" / f"weights-{newest.frozen}")

    waits = td.Callback()
    waits.after_checkpoint = lambda trainer: trainer.state.step == 2 and delete()
    trainer = train(tmp_path, 4, waits)
    assert runs.same(loaded(tmp_path), trainer.model.state_dict())
