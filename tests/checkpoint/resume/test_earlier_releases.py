"""What earlier releases stored still opens and resumes."""

import shutil
from pathlib import Path

import pytest
import torch
from fixtures import make_masked_run as script
from fixtures import make_runs_0_2_0 as runs
from torch import nn

import treadle as td
from treadle.checkpoint.resume import checkpointer

STORED = Path(script.__file__).with_name("masked_0_2_0")
RUNS = STORED.with_name("runs_0_2_0")
pytestmark = pytest.mark.filterwarnings("error", "ignore:The run goes on, but not bit for bit")


def assert_trained_as_a_plain_loop(trainer, callback):
    model, loss = script.model(), script.MaskedLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    losses = []
    for x, y in 3 * list(zip(*(each.split(4) for each in script.DATA), strict=True)):
        optimizer.zero_grad()
        losses.append(loss(model(x), y))
        losses[-1].backward()
        optimizer.step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
    assert trainer.history.steps.loss.tolist() == pytest.approx(torch.stack(losses).tolist(), 1e-4)
    assert callback.steps == list(range(1, 13))


def test_a_run_with_a_masked_loss_resumes_in_mid_epoch(tmp_path):
    folder = shutil.copytree(STORED / "run", tmp_path / "run")
    assert td.Run.open(folder).checkpoint().info["step"] == 6
    trainer = script.trainer(callback := script.Counting(fail_at=6), folder)
    assert_trained_as_a_plain_loop(script.fit(trainer, epochs=3), callback)


def test_a_saved_file_loads_and_goes_on():
    trainer = script.trainer(callback := script.Counting())
    trainer.load(STORED / "saved.pt")
    assert_trained_as_a_plain_loop(script.fit(trainer, epochs=2), callback)


@pytest.mark.parametrize("kind", ["callbacks", "phases", "two_ranks"])
def test_a_run_that_was_cut_off_ends_as_an_unbroken_one(tmp_path, kind):
    folder = shutil.copytree(RUNS / kind, tmp_path / "run")
    stored = td.Run.open(folder)
    assert stored.checkpoint().info["step"] == runs.CUT_AT
    steps = []
    seen = td.Callback()
    seen.after_step = lambda trainer: steps.append(trainer.state.step)
    resumed, unbroken = runs.fit(runs.trainer(kind, folder), seen), runs.fit(runs.trainer(kind))
    assert steps == list(range(runs.CUT_AT + 1, 13))
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())
    columns = (each.history.step_columns() for each in (td.Run.open(folder), unbroken))
    torch.testing.assert_close(*columns, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", runs.SAVED)
def test_what_was_saved_by_hand_loads(name):
    fresh, loaded = runs.fit(runs.trainer("callbacks")), runs.trainer("callbacks")
    loaded.load(RUNS / name)
    td.load_weights(plain := runs.model(), RUNS / name)
    wanted = torch.from_numpy(fresh.predict(runs.DATA[0]))
    torch.testing.assert_close(torch.from_numpy(loaded.predict(runs.DATA[0])), wanted)
    torch.testing.assert_close(plain(runs.DATA[0]), wanted)
    if not name.endswith(".safetensors"):
        torch.testing.assert_close(*(runs.fit(each).model.state_dict() for each in (loaded, fresh)))


def test_a_float16_run_of_0_1_resumes_with_todays_eps_and_says_so(tmp_path, monkeypatch):
    def train(optimizer, epochs):
        torch.manual_seed(0)
        run = td.Run(tmp_path, resume=True)
        trainer = td.Trainer(nn.Linear(2, 2).half(), nn.MSELoss(), optimizer=optimizer, run=run)
        trainer.fit(script.DATA, epochs=epochs, progress=False)
        return trainer

    with monkeypatch.context() as patch:
        patch.setattr(checkpointer, "__version__", "0.1.0")
        train(td.Optimizer(eps=1e-8), 1)
    with pytest.warns(td.TreadleWarning, match="from treadle 0.1.*eps was 1e-08 and is now 0.0001"):
        trainer = train("adamw", 2)
    assert (trainer.state.epoch, trainer.optimizer.param_groups[0]["eps"]) == (2, 1e-4)
    assert train("adamw", 3).state.epoch == 3
