import copy

import pytest
import torch
import torch.nn.functional as F
from by_hand import assert_close, assert_tier, fit, problem, snapshot, trainer_for, updates
from torch import nn

import treadle as td


def trail(model, data, epochs):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return [snapshot(model) for _ in updates(model, optimizer, data, epochs)]


def mean(states, decay=1.0):
    """Weigh each state by `decay` to the power of its age."""
    shares = [decay**age for age in reversed(range(len(states)))]
    return {
        name: sum(share * state[name] for share, state in zip(shares, states, strict=True))
        / sum(shares)
        for name, tensor in states[0].items()
        if tensor.is_floating_point()
    }


@pytest.mark.parametrize("compiled", [False, True])
def test_averages_follow_their_definitions(compiled, quick_compiler):
    model, twin, data = problem(norm=True)
    ema, sma = td.EMA(0.8), td.SMA(start=5, in_use=False)
    trainer = trainer_for(model, callbacks=[ema, sma], compile=compiled)
    history = fit(trainer, data, data, epochs=3)
    assert_tier(trainer, compiled)
    states = trail(twin, data, 3)
    assert_close(model, twin)
    assert_close(ema.weights(), mean(states, 0.8))
    assert_close(sma.weights(), mean(states[5:]))
    assert (ema.count, sma.count) == (12, 7)

    raw = twin.eval()(data[0]).detach().numpy()
    twin.load_state_dict(mean(states, 0.8), strict=False)
    assert trainer.predict(data[0]) == pytest.approx(twin(data[0]).detach().numpy())
    assert history.rows[-1]["valid_loss"] == pytest.approx(
        F.mse_loss(twin(data[0]), data[1]).item()
    )
    with ema.suspended():
        assert trainer.predict(data[0]) == pytest.approx(raw)
    with ema.applied(model):
        assert_close(model, twin)  # The batch counter too: it is still 12, and an integer.
    assert_close(model, states[-1])
    ema.copy_to(model)
    assert_close(model, twin)


@pytest.mark.parametrize(("start", "count"), [(3, 5), (0.75, 2), ("1 epoch", 4), (20, 0)])
def test_start_is_a_length(start, count):
    model, _, data = problem()
    sma = td.SMA(start)
    fit(trainer_for(model, callbacks=[sma]), data, epochs=2)
    assert sma.count == count
    assert bool(sma.evaluation_weights()) == bool(count)


def test_the_average_goes_on_across_fits_and_from_a_loaded_state():
    model, twin, data = problem()
    ema = td.EMA(0.9, start=2)
    trainer = trainer_for(model, callbacks=[ema])
    fit(trainer, data)
    loaded = td.EMA(0.9, start=2)
    second = trainer_for(problem()[0], callbacks=[loaded])
    second.load_state_dict(trainer.state_dict())
    assert second.evaluate(data) == trainer.evaluate(data)
    fit(trainer, data)
    fit(second, data)
    assert_close(ema.weights(), mean(trail(twin, data, 2)[2:], 0.9))
    assert_close(loaded.weights(), ema.weights(), 0)


def test_weights_loaded_between_fits_replace_the_average():
    model, twin, data = problem()
    ema = td.EMA(0.9)
    trainer = trainer_for(model, callbacks=[ema])
    fit(trainer, data)
    model.load_state_dict(twin.state_dict())
    assert trainer.evaluate(data) == trainer_for(twin).evaluate(data)
    trainer.reset_optimizer()
    fit(trainer, data)
    assert_close(ema.weights(), mean(trail(twin, data, 1), 0.9))


def test_frozen_and_tied_parameters_and_masks_cost_no_copy():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1))
    model[2].weight = model[1].weight
    model[0].requires_grad_(False)
    model.register_buffer("mask", torch.tensor([-torch.inf]))
    ema = td.EMA()
    fit(trainer_for(model, callbacks=[ema]), problem()[2])
    assert set(ema.weights()) == {"1.weight", "1.bias", "2.bias", "3.weight", "3.bias"}


def test_parameters_that_are_lazy_or_unfrozen_later_join_the_average():
    class Thaw(td.Callback):
        def after_epoch(self, trainer):
            trainer.model.requires_grad_(True)

    class Trail(td.Callback):
        def after_step(self, trainer):
            states.append(snapshot(trainer.model))

    model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.LazyLinear(1))
    states, sma = [], td.SMA()
    fit(trainer_for(model, callbacks=[sma, Thaw(), Trail()]), problem()[2], epochs=2)
    assert_close(sma.weights(), mean(states), 1e-6)


def test_a_half_precision_model_is_averaged_in_float32():
    model, _, data = problem()
    sma = td.SMA()
    trainer = trainer_for(model.bfloat16(), callbacks=[sma])
    steps = trainer.steps(data, steps=20, progress=False)
    states = [{k: v.float() for k, v in snapshot(model).items()} for _ in steps]
    assert_close(sma.state_dict()["weights"], mean(states), 1e-6)
    assert sma.weights()["0.weight"].dtype == torch.bfloat16
    assert trainer.predict(data[0]).shape == (16, 1)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_skipped_update_reaches_neither_average_nor_lookahead(compiled, quick_compiler):
    model, twin, (x, y) = problem(20)
    clean = tuple(torch.cat([part[:8], part[12:]]) for part in (x, y))
    x[9] = torch.nan
    ema, expected = td.EMA(0.8), td.EMA(0.8)
    callbacks = [ema, td.Lookahead(3), td.SkipNonFinite()]
    trainer = trainer_for(model, callbacks=callbacks, compile=compiled)
    fit(trainer, (x, y))
    assert_tier(trainer, compiled)
    fit(trainer_for(twin, callbacks=[expected, td.Lookahead(3)]), clean)
    assert_close(model, twin)
    assert_close(ema.weights(), expected.weights())


def test_one_cycle_clipping_and_ema_compile_once(either_compiler, compiles):
    class Count(td.Callback):
        def after_epoch(self, trainer):
            counts.append(len(compiles))

    model, twin, data = problem()
    counts, ema = [], td.EMA(0.9)
    trainer = trainer_for(model, clip=0.5, callbacks=[ema, Count()], compile=True)
    fit(trainer, data, data, epochs=4, schedule=td.OneCycle())
    assert_tier(trainer, True)
    assert counts == [1, 1, 1, 1]

    optimizer = torch.optim.AdamW(twin.parameters())
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=16)
    states = []
    for _ in updates(twin, optimizer, data, 4, lambda p: nn.utils.clip_grad_norm_(p, 0.5)):
        states.append(snapshot(twin))
        cycle.step()
    assert_close(model, twin)
    assert_close(ema.weights(), mean(states, 0.9))


def test_what_cannot_work_is_refused():
    model, twin, data = problem()
    with pytest.raises(td.SettingError, match="decay must be below 1"):
        td.EMA(1)
    with pytest.raises(td.SettingError, match=r"one average.*in_use=False"):
        fit(trainer_for(model, callbacks=[td.EMA(), td.SMA()]), data)
    assert_close(model, twin, 0)
    ema = td.EMA()
    fit(trainer_for(model, callbacks=[ema]), data)
    with pytest.raises(td.SettingError, match="average of another model"):
        fit(trainer_for(twin, callbacks=[ema]), data)
    with pytest.raises(td.SettingError, match=r"has 0\.weight of shape \(5, 3\)"):
        ema.copy_to(nn.Linear(1, 1))
    ema.copy_to(copy.deepcopy(model))


@pytest.mark.parametrize("start", [0.5, "1 epoch"])
def test_a_longer_resume_cannot_move_the_start(start, tmp_path):
    def train(epochs, folder):
        torch.manual_seed(0)
        average, run = td.SMA(start), td.Run(tmp_path / folder, resume=True)
        trainer = td.Trainer(nn.Linear(1, 1), nn.MSELoss(), callbacks=[average], run=run)
        trainer.fit((torch.ones(4, 1), torch.ones(4)), epochs=epochs, batch_size=2, progress=False)
        return average.weights()

    train(2, "broken")
    if start == 0.5:
        with pytest.raises(td.RunError, match="average starts at a fraction of the length"):
            train(4, "broken")
    else:
        torch.testing.assert_close(train(4, "broken"), train(4, "whole"), rtol=0, atol=0)


def spectral_norm_of_weight_norm(layer):
    return nn.utils.parametrizations.spectral_norm(nn.utils.parametrizations.weight_norm(layer))


@pytest.mark.parametrize(
    "normalize",
    [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm, spectral_norm_of_weight_norm],
)
def test_an_averaged_weight_keeps_its_spectral_norm(normalize, tmp_path):
    def script(folder, epochs, *averages):
        torch.manual_seed(0)
        data = torch.randn(64, 16), torch.randn(64, 16)
        model, run = normalize(nn.Linear(16, 16, bias=False)), td.Run(folder, resume=True)
        trainer = td.Trainer(model, F.mse_loss, lr=0.03, seed=0, callbacks=averages, run=run)
        trainer.fit(data, data, epochs=epochs, batch_size=4, progress=False)
        return trainer

    script(tmp_path / "averaged", 3, td.SMA())
    trainer = script(tmp_path / "averaged", 6, td.SMA())
    assert_close(trainer.model, script(tmp_path / "raw", 6).model)
    saved = normalize(nn.Linear(16, 16, bias=False)).eval()
    td.load_weights(saved, tmp_path / "averaged")
    for weight in (torch.tensor(trainer.predict(torch.eye(16))), saved(torch.eye(16))):
        assert torch.linalg.matrix_norm(weight, 2).item() == pytest.approx(1, abs=2e-3)
