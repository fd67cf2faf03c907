import pytest
import torch
import toys
from torch import nn
from toys import callback, classes, fit

import treadle as td


def model():
    body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout())
    return nn.Sequential(body, nn.Dropout(), nn.Linear(8, 3))


def in_eval(net):
    return [name for name, module in net.named_modules() if not module.training]


def in_eval_while_fitting(trainer):
    seen = []
    watch = callback(after_step=lambda trainer: seen.append(in_eval(trainer.model)))
    fit(trainer, classes(), classes(), epochs=2, callbacks=[watch])
    assert seen[0] == seen[1]
    assert not any(module.training for module in trainer.model.modules())
    return seen[0]


@pytest.mark.parametrize(
    ("prepare", "expected"),
    [
        (lambda net: net.eval(), []),
        (lambda net: net[0].eval(), []),
        (lambda net: net[1].eval(), ["1"]),
        (lambda net: net[0][1].eval(), ["0.1"]),
        (lambda net: net[0].requires_grad_(False), ["0.1"]),
        (lambda net: net[0].requires_grad_(False).eval(), ["0", "0.0", "0.1", "0.2"]),
    ],
)
def test_what_stays_in_eval_mode_in_every_fit(prepare, expected):
    trainer = toys.trainer(model())
    prepare(trainer.model)
    assert in_eval_while_fitting(trainer) == in_eval_while_fitting(trainer) == expected


def test_what_is_thawed_or_set_to_train_between_fits_trains():
    trainer = toys.trainer(model())
    trainer.model[0].requires_grad_(False).eval()
    trainer.model[1].eval()
    in_eval_while_fitting(trainer)
    trainer.model[0].requires_grad_(True)
    trainer.model[1].train()
    assert in_eval_while_fitting(trainer) == []


def test_evaluate_and_predict_use_eval_mode_and_put_every_mode_back():
    trainer, (x, y) = toys.trainer(model()), classes()
    trainer.model[0].eval()
    trainer.model[0][2].train()
    before = toys.weights(trainer.model)
    trainer.evaluate((x, y))
    assert (trainer.predict(x) == trainer.predict(x)).all()
    assert in_eval(trainer.model) == ["0", "0.0", "0.1"]
    assert before.equal(toys.weights(trainer.model))


def test_a_fit_under_inference_mode_is_refused_and_spoils_nothing():
    trainer = toys.trainer(callbacks=[td.EMA()])
    with torch.inference_mode(), pytest.raises(td.SettingError, match="inference_mode"):
        toys.fit(trainer, toys.classes())
    assert toys.fit(trainer, toys.classes()).step_count == 1


def two_norms():
    body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False))
    return nn.Sequential(body, nn.BatchNorm1d(4), nn.Linear(4, 3))


@pytest.mark.parametrize("mode", [False, True])
@pytest.mark.parametrize("event", ["after_epoch", "after_step", "on_log", "steps"])
def test_code_that_samples_between_updates_does_not_change_what_trains(event, mode):
    model = two_norms()
    trainer = toys.trainer(model)
    trainer.freeze("0")
    if event == "steps":
        for _ in trainer.steps(classes(), epochs=3, progress=False):
            model.eval().train(mode)
    else:
        sampling = callback(**{event: lambda *_: model.eval().train(mode)})
        fit(trainer, classes(), epochs=3, callbacks=[sampling])
    assert model[0][1].num_batches_tracked == 0
    assert model[1].num_batches_tracked == len(trainer.history.steps)


@pytest.mark.parametrize(
    ("event", "part", "updates"),
    [
        ("after_step", "0", [4, 4]),
        ("after_step", "1", [4, 1]),
        ("before_epoch", "", [0, 0]),
        ("before_step", "0", [0, 4]),
    ],
)
def test_eval_mode_lasts_on_a_single_layer_or_if_set_before_training(event, part, updates):
    model = two_norms()
    setting = callback(**{event: lambda *_: model.get_submodule(part).eval()})
    fit(toys.trainer(model), classes(), steps=4, callbacks=[setting])
    assert [model[0][1].num_batches_tracked, model[1].num_batches_tracked] == updates


def test_a_callback_may_freeze_and_then_sample():
    model = two_norms()
    both = callback(after_step=lambda trainer: (trainer.freeze("0"), model.eval()))
    fit(toys.trainer(model), classes(), steps=4, callbacks=[both])
    assert [model[0][1].num_batches_tracked, model[1].num_batches_tracked] == [1, 4]


def test_a_loop_that_samples_and_breaks_resumes_in_train_mode(tmp_path):
    for stop in (2, None):
        trainer = toys.trainer(model := two_norms(), run=td.Run(tmp_path, resume=True))
        for state in trainer.steps(classes(), steps=4, progress=False):
            model.eval()
            if state.step == stop:
                break
    assert model[1].num_batches_tracked == 4


def test_a_second_trainer_keeps_what_the_user_set_to_eval():
    model = two_norms()
    model[0].requires_grad_(False).eval()
    for _ in range(2):
        fit(toys.trainer(model), classes())
    assert model[0][1].num_batches_tracked == 0
