import pytest
import runs_by_trainer as runs
import torch
import toys
from by_hand import assert_close, assert_tier, fit, problem, trainer_for, updates

import treadle as td


@pytest.mark.parametrize(
    ("name", "compiled"), [("SGD", False), ("RAdam", False), ("AdamW", False), ("AdamW", True)]
)
def test_lookahead_matches_the_paper_across_fits(name, compiled, quick_compiler):
    model, twin, data = problem()
    trainer = trainer_for(model, optimizer=name, callbacks=[td.Lookahead(3, 0.4)], compile=compiled)
    fit(trainer, data)
    fit(trainer, data, epochs=2)
    assert_tier(trainer, compiled)

    slow = [parameter.detach().clone() for parameter in twin.parameters()]
    optimizer = getattr(torch.optim, name)(twin.parameters(), lr=0.05)
    for step, _ in enumerate(updates(twin, optimizer, data, 3), 1):
        if step % 3 == 0:
            for kept, fast in zip(slow, twin.parameters(), strict=True):
                kept += 0.4 * (fast.data - kept)
                fast.data.copy_(kept)
    assert_close(model, twin)


def test_weights_loaded_between_fits_are_not_pulled_back():
    model, twin, data = problem()
    trainer = trainer_for(model, optimizer="sgd", callbacks=[td.Lookahead(3)])
    fit(trainer, data)
    model.load_state_dict(twin.state_dict())
    fit(trainer, data, lr=0.0)
    assert_close(model, twin, 0)


def test_a_layer_frozen_in_mid_cycle_stays_as_it_is():
    model, _, data = problem()
    trainer = trainer_for(model, callbacks=[td.Lookahead(3)])
    fit(trainer, data)
    before = model[0].requires_grad_(False).weight.clone()
    fit(trainer, data)
    assert torch.equal(model[0].weight, before)


def test_bad_settings_are_refused():
    with pytest.raises(td.SettingError, match="k must be an int, 1 or more"):
        td.Lookahead(0)
    with pytest.raises(td.SettingError, match="alpha must be"):
        td.Lookahead(alpha=2)


@pytest.mark.parametrize("crash_at", [4, 5, 9])
def test_a_resume_has_the_slow_weights_of_what_a_callback_thawed(tmp_path, crash_at):
    def train(path, *callbacks):
        own = [td.Lookahead(3), td.EMA(0.5)]
        trainer = runs.trainer(path, run={"save_every": 1}, callbacks=own)
        trainer.freeze(except_="4")
        callbacks = [runs.at_step(3, trainer.unfreeze), *callbacks]
        data = toys.classes()
        toys.fit(trainer, data, data, epochs=2, batch_size=4, callbacks=callbacks)
        return runs.outcome(trainer)

    with pytest.raises(runs.Crash):
        train(tmp_path, runs.at_step(crash_at, runs.crash))
    assert train(tmp_path) == train(None)
