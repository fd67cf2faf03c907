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
