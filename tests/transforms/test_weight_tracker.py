import by_hand
import pytest
import torch
import toys
from torch import nn
from toys import callback, classes, fit

import treadle as td


@pytest.mark.parametrize("outputs", [3, 5])
def test_a_layer_that_appears_in_a_fit_is_averaged_from_then_on(outputs):
    seen = []

    def replace_head(trainer):
        if trainer.state.step == 1:
            trainer.model[-1] = nn.Linear(8, outputs)
        else:
            seen.append(trainer.model[-1].bias.detach().clone())

    trainer = toys.trainer(lr=0.1, callbacks=[average := td.SMA()])
    fit(trainer, classes(), batch_size=6, callbacks=[callback(after_step=replace_head)])
    # Its first weights stand for the update that it missed.
    assert torch.allclose(average.weights()["2.bias"], torch.stack([seen[0], *seen]).mean(0))


@pytest.mark.parametrize("keeper", [td.KeepBest, td.EarlyStopping])
def test_best_weights_of_other_layers_are_not_restored(keeper):
    def grow(trainer):
        if trainer.state.epoch == 1:
            trainer.model.append(nn.Linear(3, 3))
            nn.init.constant_(trainer.model[-1].bias[:1], 99)

    trainer = toys.trainer(callbacks=[keeper(), td.Lookahead(2), callback(before_epoch=grow)])
    with pytest.warns(td.TreadleWarning, match="layers have changed since its best step, 1"):
        history = fit(trainer, classes(), classes(), epochs=3)
    assert trainer.evaluate(classes())["loss"] == history.rows[-1]["valid_loss"]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_parameter_unfrozen_in_mid_epoch_is_averaged_with_its_frozen_value(
    compiled, quick_compiler
):
    model, _, data = by_hand.problem(24)
    model[0].requires_grad_(False)
    seen = []

    def after_step(trainer):
        seen.append(model[0].weight.detach().clone())
        model.requires_grad_(trainer.state.step >= 3)[-1].requires_grad_(True)

    callbacks = [average := td.SMA(), callback(after_step=after_step)]
    by_hand.fit(by_hand.trainer_for(model, callbacks=callbacks, compile=compiled), data)
    torch.testing.assert_close(average.weights()["0.weight"], torch.stack(seen).mean(0))


def test_the_slow_weights_of_an_unfrozen_parameter_start_from_what_was_loaded():
    model, twin, data = by_hand.problem()
    model[0].requires_grad_(False)
    trainer = by_hand.trainer_for(model, optimizer="sgd", callbacks=[td.Lookahead(2)])
    for state in trainer.steps(data, steps=2, progress=False):
        if state.step == 1:
            nn.init.ones_(model[0].weight).requires_grad_(True)
            twin.load_state_dict(model.state_dict())
    nn.functional.mse_loss(twin(data[0]), data[1]).backward()
    torch.testing.assert_close(model[0].weight, 1 - 0.5 * 0.05 * twin[0].weight.grad)
