import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from torch import nn

import treadle as td
from treadle.engine.events import overriding

DATA = toys.classes()


class Kept(td.Logger):
    def __init__(self, fails=lambda call: False, **arguments):
        super().__init__(**arguments)
        self.entries, self.calls, self.fails = [], 0, fails

    def write(self, entries):
        self.calls += 1
        if self.fails(self.calls):
            raise OSError("no room")
        self.entries += entries

    def of(self, name):
        return {step: value for step, key, value in self.entries if key == name}


@pytest.mark.filterwarnings("error::treadle.TreadleWarning")
def test_a_failing_logger_rests_and_the_others_go_on(caplog):
    broken, shaky, sound = Kept(lambda call: True), Kept(lambda call: call == 1), Kept()
    trainer = toys.trainer(callbacks=[broken, shaky, sound])
    toys.fit(trainer, DATA, epochs=6)
    assert broken.calls == 3
    assert "is off until the next fit" in caplog.text
    assert list(sound.of("train_loss")) == [1, 2, 3, 4, 5, 6]
    assert list(shaky.of("train_loss")) == [2, 3, 4, 5, 6]
    broken.fails = lambda call: False
    toys.fit(trainer, DATA)
    assert list(broken.of("train_loss")) == [7]


def test_a_value_that_cannot_be_logged_costs_only_itself(caplog):
    logger, odd = Kept(), toys.callback(after_step=lambda trainer: trainer.log("odd", object()))
    toys.fit(toys.trainer(callbacks=[logger, odd]), DATA, epochs=5)
    assert caplog.text.count("could not log 'odd'") == 1
    assert len(logger.of("train_loss")) == 5


def test_loggers_listen_to_no_step_and_stay_on_the_main_process():
    loggers = [td.CSVLogger(), td.TensorBoardLogger(), td.WandbLogger()]
    assert not overriding(loggers, "before_step") + overriding(loggers, "after_step")
    assert all(logger.main_process_only for logger in loggers)


def test_a_logger_added_during_a_fit_starts_there():
    trainer, logger = toys.trainer(), Kept(interval=1)
    for state in trainer.steps(DATA, steps=5, progress=False):
        if state.step == 2:
            trainer.add_callback(logger)
    assert list(logger.of("step/loss")) == [3, 4, 5]


def test_diagnosis_reaches_no_logger():
    logger = Kept()
    toys.trainer(callbacks=[logger]).find_lr(DATA)
    assert logger.entries == []


def test_watching_changes_no_weight(tmp_path):
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 22

        def __getitem__(self, row):
            return DATA[0][row] + torch.rand(()) + random.random(), DATA[1][row]

    def trained(*callbacks):
        trainer = toys.trainer(toys.mlp(3, nn.BatchNorm1d(8), nn.Dropout()), callbacks=callbacks)
        toys.fit(trainer, Noisy(), epochs=2, batch_size=8)
        return toys.weights(trainer.model)

    watched = trained(td.TensorBoardLogger(tmp_path), td.LayerHistograms(every=2))
    assert torch.equal(watched, trained())


def test_layer_histograms_match_a_pass_by_hand():
    logger, model = Kept(), toys.mlp()
    trainer = toys.trainer(callbacks=[logger, td.LayerHistograms("0", every=1)])
    toys.fit(trainer, DATA, shuffle=False)
    F.cross_entropy(model(DATA[0]), DATA[1]).backward()
    for name, values in {
        "parameters/0.weight": model[0].weight,
        "gradients/0.weight": model[0].weight.grad,
        "outputs/0": model[0](DATA[0]),
    }.items():
        found = logger.of(name)[1]
        assert found.counts.tolist() == np.histogram(values.detach(), found.edges)[0].tolist()
        assert found.count == values.numel()
    assert not logger.of("parameters/2.weight")
