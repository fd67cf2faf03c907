"""What release 0.2.0 stored goes on to the weights of a plain loop."""

import shutil
from pathlib import Path

import pytest
import torch
from fixtures import make_masked_run as script

import treadle as td

STORED = Path(script.__file__).with_name("masked_0_2_0")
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
