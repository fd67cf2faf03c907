import copy
import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from torch import nn
from toys import Stream, Wrapped, batches, callback, classes, fit, mlp

import treadle as td
from treadle.compile import cost_model, evaluation
from treadle.compile.graph import Graph

pytestmark = pytest.mark.usefixtures("quick_compiler")

X, Y = classes(16 * 4 + 1)


@pytest.fixture
def unverified(monkeypatch):
    """Verification would refuse `marking`."""
    monkeypatch.setattr(Graph, "admit", lambda *_: None)


def marking(net, x):
    """Its last column tells the rows that a program computed."""
    return F.pad(net(x), (0, 1), value=float(torch.compiler.is_compiling()))


def compiled_rows(predictions):
    return np.flatnonzero(predictions[:, -1]).tolist()


def test_compiled_results_are_the_plain_ones_and_one_program_serves_each_verb(compiles):
    model = mlp(3, nn.BatchNorm1d(8), nn.Dropout())
    trainer = toys.trainer(model, compile=True, metrics=["accuracy"])
    for _ in range(2):
        scores = trainer.evaluate((X, Y), batch_size=4, per_sample=True)
        predictions = trainer.predict(X, batch_size=4)
        with torch.no_grad():
            wanted = copy.deepcopy(model).eval()(X)
            model[0].weight.mul_(2)
        np.testing.assert_allclose(predictions, wanted, atol=1e-6)
        losses = F.cross_entropy(wanted, Y, reduction="none")
        np.testing.assert_allclose(scores["losses"], losses, atol=1e-6)
        assert scores["loss"] == pytest.approx(losses.mean().item())
        assert scores["accuracy"] == pytest.approx((wanted.argmax(1) == Y).double().mean().item())
    assert len(compiles) == 2


def test_the_first_batch_a_short_last_one_and_a_small_set_stay_eager(compiles, unverified):
    trainer = toys.trainer(Wrapped(marking), compile=True)
    assert not compiled_rows(trainer.predict(X[:1]))
    assert not compiles
    assert compiled_rows(trainer.predict((X,), batch_size=4)) == list(range(4, 64))
    assert not compiled_rows(trainer.predict(X[:60], batch_size=4))
    stream = Stream(batches((X.repeat(2, 1)[:80],), 4))
    assert compiled_rows(trainer.predict(stream)) == list(range(60, 80))
    assert len(compiles) == 1


def test_one_program_takes_every_length(compiles):
    model = Wrapped(lambda net, x: net(x).mean(1))
    data = [(torch.randn(4, 2 + at % 7, 4),) for at in range(20)]
    predictions = toys.trainer(model, compile=True).predict(data)
    wanted = torch.cat([model(x) for (x,) in data]).detach()
    np.testing.assert_allclose(predictions, wanted, atol=1e-6)
    assert len(compiles) == 1


def test_auto_goes_by_the_work_of_all_planned_validations(monkeypatch, unverified):
    monkeypatch.setattr(evaluation, "LEAST_ESTIMATED", 16)
    monkeypatch.setattr(cost_model, "break_even", lambda *_: 40)

    def share(prediction, target):
        return prediction[:, -1].mean()

    def compiled_share(epochs):
        trainer = toys.trainer(Wrapped(marking), compile="auto", metrics=[share])
        rows = fit(trainer, (X[:4], Y[:4]), (X, Y), batch_size=4, epochs=epochs).rows
        return {row["valid_share"] for row in rows}

    assert compiled_share(2) == {0}
    assert list(compiled_share(3)) == [pytest.approx(60 / 65)]


def test_a_resumed_run_validates_as_an_unbroken_one(tmp_path, unverified):
    def run(folder, epochs):
        # A fresh trainer has no programs, and this model's loss tells how it was run.
        run = td.Run(tmp_path / folder, resume=True)
        trainer = toys.trainer(Wrapped(marking), compile=True, run=run)
        history = fit(trainer, [(X[:4], Y[:4])], batches((X, Y), 4), epochs=epochs)
        return [row["valid_loss"] for row in history.rows], trainer

    run("broken", 1)
    losses, trainer = run("broken", 2)
    assert losses == run("unbroken", 2)[0]
    assert losses[1] != toys.trainer(trainer.model).evaluate((X, Y), batch_size=4)["loss"]


@pytest.mark.parametrize("habit", ["branches", "collects", "has a hook"])
def test_what_cannot_be_compiled_runs_eagerly_and_quietly(habit, compiles, caplog):
    seen = []

    def forward(net, x):
        if habit == "collects":
            seen.append(x)
        return net(x) if habit != "branches" or x.isfinite().all() else x

    model = Wrapped(forward)
    if habit == "has a hook":
        model.net.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0]))
    with caplog.at_level(logging.WARNING):
        predictions = toys.trainer(model, compile=True).predict(X, batch_size=4)
    assert not compiles
    assert not caplog.records
    assert habit == "branches" or torch.equal(torch.cat(seen), X)
    np.testing.assert_allclose(predictions, mlp()(X).detach(), atol=1e-6)


def test_a_callback_sees_every_batch_and_may_change_the_model():
    outputs, model = [], Wrapped(lambda net, x: -x if net.flipped else x + 0)
    model.net.flipped = False

    def watch(trainer):
        outputs.append(trainer.state.output)
        model.net.flipped = len(outputs) >= 8

    trainer = toys.trainer(model, compile=True, callbacks=[callback(after_batch=watch)])
    wanted = torch.cat([X[:32], -X[32:]])
    np.testing.assert_array_equal(trainer.predict(X, batch_size=4), wanted)
    assert torch.equal(torch.cat(outputs), wanted)


def test_bad_values_in_a_compiled_batch_are_named():
    wrong = Y.clone()
    wrong[40] = 7
    with pytest.raises(td.DataError, match="holds 7"):
        toys.trainer(compile=True).evaluate((X, wrong), batch_size=4)
    with pytest.raises(IndexError, match="out of range"):
        toys.trainer(nn.Embedding(3, 2), compile=True).predict(wrong, batch_size=4)


def test_programs_use_the_weights_that_stand_in(compiles):
    trainer = toys.trainer(compile=True, lr=0.1)
    before = trainer.predict(X, batch_size=4)
    fit(trainer, (X, Y), batch_size=None)
    np.testing.assert_array_equal(trainer.predict(X, batch_size=4, at="initial"), before)
    with torch.inference_mode():
        after = trainer.predict(X, batch_size=4)
    np.testing.assert_allclose(after, trainer.model(X).detach(), atol=1e-6)


def test_a_model_that_samples_scores_alike_whether_or_not_it_has_yet_been_compiled(compiles):
    trainer = toys.trainer(Wrapped(lambda net, x: net(x + torch.randn_like(x))), compile=True)
    assert trainer.evaluate((X, Y), batch_size=4) == trainer.evaluate((X, Y), batch_size=4)
    assert len(compiles) == 1


def test_a_program_runs_in_the_trainers_precision(compiles):
    predictions = toys.trainer(compile=True, precision="bf16").predict(X, batch_size=4)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        np.testing.assert_array_equal(predictions, torch.cat(list(map(mlp(), X.split(4)))).float())
    assert len(compiles) == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_skips_padding_gives_its_own_values_in_every_batch():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    model = Wrapped(lambda net, x: net(x, src_key_padding_mask=x[..., 0] == 0), encoder).eval()
    x = torch.randn(64, 5, 4)
    x[::2, 3:] = 0
    predictions = toys.trainer(model, compile=True).predict(x, batch_size=4)
    with torch.no_grad():
        np.testing.assert_allclose(predictions, model(x), atol=1e-5)


def test_a_model_with_control_flow_can_be_weighed(monkeypatch):
    monkeypatch.setattr(evaluation, "LEAST_ESTIMATED", 16)
    model = Wrapped(lambda _, x: torch.cond(x.sum() > 0, lambda a: a + 1, lambda a: -a, (x,)))
    predictions = toys.trainer(model, compile="auto").predict(X[:16], batch_size=1)
    np.testing.assert_allclose(predictions, torch.cat(list(map(model, X[:16].split(1)))))


def test_a_program_follows_changes_to_the_model_and_the_loss():
    model, loss = Wrapped(lambda net, x: net(x) * net.gain), nn.CrossEntropyLoss()
    model.net.gain = 1.0
    trainer = toys.trainer(model, loss, compile=True)
    changes = [(model.net, "gain", 1.0), (model.net, "gain", 2.5), (loss, "ignore_index", 1)]
    for owner, name, value in [*changes, (model.net, "1", nn.ReLU())]:
        setattr(owner, name, value)
        found = trainer.evaluate((X, Y), batch_size=4)["loss"]
        assert found == pytest.approx(loss(model(X), Y).item())


def test_a_masked_loss_is_compiled_and_weighed_by_its_mask(compiles):
    def loss(scores, target):
        losses = F.cross_entropy(scores, target, reduction="none")
        return (losses * (target > 0)).sum() / (target > 0).sum().clamp(min=1)

    found = toys.trainer(loss=loss, compile=True).evaluate((X, Y), batch_size=4)["loss"]
    assert found == pytest.approx(loss(mlp()(X), Y).item())
    assert len(compiles) == 1
