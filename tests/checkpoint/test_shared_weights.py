"""Snapshots, trials and diagnoses share frozen weights with the model, and still restore them."""

import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

import treadle as td
from treadle.internals.copy_on_write import address

WIDTH = 520  # `Undo` copies anything smaller.
DATA = torch.ones(8, WIDTH), torch.ones(8, 1)


@pytest.fixture(params=["in memory", "mapped"])
def trainer(request, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH).requires_grad_(False), nn.Linear(WIDTH, 1))
    if request.param == "mapped":  # As `from_pretrained` leaves it.
        if sys.platform != "linux":
            pytest.skip("only Linux names a mapping's file")
        save_file(model[0].state_dict(), tmp_path / "base")
        model[0].load_state_dict(load_file(tmp_path / "base"), assign=True)
    return td.Trainer(model, F.mse_loss, compile=False, device="cpu")


def test_frozen_weights_are_never_copied(trainer):
    weight = trainer.model[0].weight
    before = address(weight)
    cpu = torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[cpu], profile_memory=True) as profile:
        trainer.fit(DATA, DATA, callbacks=[td.KeepBest()], progress=False)
        trainer.snapshot("early")
        trainer.find_lr(DATA, steps=12, end=0.01)
        with trainer.trial():
            trainer.fit(DATA, progress=False)
        trainer.evaluate(DATA, at="early")
        trainer.reset("early")
    copies = [e for e in profile.events() if e.name.startswith("aten::empty")]
    assert weight.nbytes not in {event.self_cpu_memory_usage for event in copies}
    assert address(weight) == before


CHANGES = {
    "trained": lambda t: (t.unfreeze(), t.fit(DATA, progress=False)),
    "written through data": lambda t: t.model[0].weight.data[-1, -1:].add_(1),
    "written through NumPy": lambda t: t.model[0].weight.numpy().fill(0),
    "replaced": lambda t: setattr(t.model[0].weight, "data", torch.ones(WIDTH, WIDTH)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_one_that_changes_is_restored(trainer, change, tmp_path):
    weight = trainer.model[0].weight
    first = weight.clone()
    trainer.snapshot("first")
    with trainer.trial():
        CHANGES[change](trainer)
    assert torch.equal(weight, first)
    CHANGES[change](trainer)
    second = weight.detach().clone()
    trainer.snapshot("second")
    save_file({"weight": torch.zeros(WIDTH, WIDTH)}, tmp_path / "base")
    for name, wanted in [("first", first), ("second", second)]:
        trainer.reset(name)
        assert torch.equal(weight, wanted)
