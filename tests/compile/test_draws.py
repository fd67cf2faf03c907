"""Eager training draws torch's own random numbers, and compiled training follows its seed."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import Apply

import treadle as td

DATA = torch.linspace(-1, 1, 256 * 64).view(256, 64).cos(), torch.linspace(0, 1, 256)


def fitted(middle, epochs=1, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), middle, nn.Linear(64, 1))
    trainer = td.Trainer(model, F.mse_loss, **{"seed": 0, "compile": False} | options)
    trainer.fit(DATA, epochs=epochs, progress=False)
    return trainer


def test_eager_training_gives_the_bits_of_a_plain_loop_from_the_same_rng_state():
    model = nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8),
        nn.Dropout(0.3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 1), nn.Flatten(0),
    )  # fmt: skip
    twin, states = copy.deepcopy(model), []
    model.register_forward_pre_hook(lambda *_: states.append(torch.get_rng_state()))
    trainer = td.Trainer(model, F.mse_loss, optimizer="sgd", lr=2**-7, compile=False)
    trainer.fit(DATA, shuffle=False, progress=False)
    optimizer = torch.optim.SGD(twin.parameters(), 2**-7)
    torch.set_rng_state(states[0])
    for inputs, target in zip(*(part.split(64) for part in DATA), strict=True):
        optimizer.zero_grad()
        F.mse_loss(twin(inputs), target).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("compile", [False, True])
def test_a_resumed_run_draws_the_same_masks(tmp_path, compile, quick_compiler):
    fitted(nn.Dropout(0.3), run=tmp_path, compile=compile)
    resumed = fitted(nn.Dropout(0.3), 2, run=td.Run(tmp_path, resume=True), compile=compile)
    unbroken = fitted(nn.Dropout(0.3), 2, compile=compile)
    assert resumed.explain().startswith("whole step" if compile else "eager")
    assert resumed.model[0].weight.equal(unbroken.model[0].weight)


def test_a_failed_update_is_replayed_with_its_masks():
    def unlucky(inputs):
        return inputs / F.dropout(torch.ones(64), 0.5)[:5].max()

    with pytest.raises(td.NonFiniteError) as caught:
        fitted(Apply(unlucky), 500)
    assert caught.value.step > 1
    assert (caught.value.origin, caught.value.name) == ("module", "1")
    assert "other draws" not in str(caught.value)
