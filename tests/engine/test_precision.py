import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from by_hand import assert_close, assert_tier, batches, fit, problem, trainer_for
from torch import nn

import treadle as td
from treadle.engine.precision import Precision


def single_precision():
    model, twin, data = problem()
    return model.float(), twin.float(), tuple(part.float() for part in data)


def loss_under(dtype, model, x, y):
    with torch.autocast("cpu", dtype):
        prediction = model(x)
    return F.mse_loss(prediction.float(), y)


@pytest.mark.parametrize("compiled", [False, True])
def test_bf16_matches_autocast_in_training_and_evaluation(compiled, quick_compiler):
    model, twin, data = single_precision()
    trainer = trainer_for(model, optimizer="sgd", precision="bf16", compile=compiled)
    fit(trainer, data)
    assert_tier(trainer, compiled)
    optimizer = torch.optim.SGD(twin.parameters(), 0.05)
    for x, y in batches(data):
        optimizer.zero_grad()
        loss_under(torch.bfloat16, twin, x, y).backward()
        optimizer.step()
    assert_close(model, twin, 1e-6)
    expected = loss_under(torch.bfloat16, twin, *data).item()
    assert trainer.evaluate(data, batch_size=1)["loss"] == pytest.approx(expected, rel=1e-6)
    assert trainer.predict(data[0]).dtype == np.float32


@pytest.mark.parametrize("accumulate", [1, 2])
def test_fp16_matches_grad_scaler(accumulate, monkeypatch):
    monkeypatch.setattr(Precision, "GROWTH_INTERVAL", 3)
    model, twin, data = single_precision()
    trainer = trainer_for(model, optimizer="sgd", precision="fp16", clip=1, accumulate=accumulate)
    history = fit(trainer, data, epochs=6)
    optimizer = torch.optim.SGD(twin.parameters(), 0.05)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    for index, (x, y) in enumerate(batches(data) * 6, 1):
        scaler.scale(loss_under(torch.float16, twin, x, y)).backward()
        if index % accumulate == 0:
            scaler.unscale_(optimizer)
            for parameter in twin.parameters():
                parameter.grad /= accumulate
            nn.utils.clip_grad_norm_(twin.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert_close(model, twin, 1e-4)
    assert trainer.state_dict()["precision"]["scale"] == scaler.get_scale()
    assert history.epochs["skipped"].sum() == 24 // accumulate - history.step_count > 0


@pytest.mark.parametrize("compiled", [False, True])
def test_an_overflow_advances_nothing_and_clipping_follows_unscaling(compiled):
    model, _, (x, y) = single_precision()
    y += 20
    y[8:12] *= 20  # This batch overflows at a scale that the others can take.
    trainer = trainer_for(model, optimizer="sgd", precision="fp16", clip=1, compile=compiled)
    options = {"batch_size": 4, "shuffle": False, "progress": False}
    before, moves = copy.deepcopy(model), []
    for _ in trainer.steps((x, y), steps=10, schedule=td.Linear(), **options):
        new, old = (nn.utils.parameters_to_vector(m.parameters()) for m in (model, before))
        moves.append((new - old).norm().item())
        before = copy.deepcopy(model)
    assert_tier(trainer, compiled)
    assert moves == pytest.approx([0.05 * (1 - step / 10) for step in range(10)], rel=1e-3)
    assert trainer.history.epochs["skipped"].iloc[-2:].sum() > 0


def test_fp16_does_not_take_bad_data_for_an_overflow():
    model, _, (x, y) = single_precision()
    with pytest.raises(td.NonFiniteError):
        fit(trainer_for(model, precision="fp16"), (x * torch.nan, y))


def test_losses_add_up_beyond_the_range_of_fp16():
    model, _, (x, y) = single_precision()
    found = trainer_for(model, precision="fp16", metrics=["mse"]).evaluate((x, y + 1000))
    expected = F.mse_loss(model(x), y + 1000).item()
    assert found == pytest.approx({"loss": expected, "mse": expected}, rel=1e-5)


def test_what_cannot_work_is_refused():
    with pytest.raises(td.SettingError, match="precision='half' is unknown"):
        trainer_for(nn.Linear(1, 1), precision="half")
    with pytest.raises(td.SettingError, match=r"needs float32 weights.*float64"):
        trainer_for(problem()[0], precision="bf16")
