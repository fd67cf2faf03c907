import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from toys import Wrapped, classes, fit, mlp, weights

import treadle as td

X, Y = classes()
LEFT, RIGHT = X[:, :2], X[:, 2:]


def halves(net, left, right):
    return net(torch.cat([left, right], 1))


def carrying(net, x, labels=None):
    logits = net(x)
    return {"logits": logits} | (
        {} if labels is None else {"loss": F.cross_entropy(logits, labels)}
    )


ENTROPY = F.cross_entropy
SAME_TRAINING = {
    "flat inputs": (halves, ENTROPY, (LEFT, RIGHT, Y)),
    "nested inputs": (halves, ENTROPY, ((LEFT, RIGHT), Y)),
    "keyword inputs": (halves, ENTROPY, ({"right": RIGHT, "left": LEFT}, Y)),
    "named target": (lambda net, x: net(x), td.Supervised(ENTROPY, target="t"), {"x": X, "t": Y}),
    "tuple output": (lambda net, x: (net(x), x), ENTROPY, (X, Y)),
    "logits": (lambda net, x: {"hidden": x, "logits": net(x)}, ENTROPY, (X, Y)),
    "chosen output": (lambda net, x: (x, net(x)), td.Supervised(ENTROPY, output=1), (X, Y)),
    "own loss of a tuple": (lambda net, x: (net(x), x), lambda p, t: ENTROPY(p[0], t), (X, Y)),
    "carried loss": (carrying, None, {"x": X, "labels": Y}),
}  # fmt: skip


@pytest.mark.parametrize("name", SAME_TRAINING)
def test_inputs_and_outputs_of_every_structure_train_alike(name):
    function, loss, data = SAME_TRAINING[name]
    trainer = toys.trainer(Wrapped(function), loss, metrics=["accuracy"])
    reference = toys.trainer(metrics=["accuracy"])
    fit(trainer, data, batch_size=8)
    fit(reference, (X, Y), batch_size=8)
    assert torch.equal(weights(trainer.model), weights(reference.model))
    assert trainer.evaluate(data) == pytest.approx(reference.evaluate((X, Y)))
    np.testing.assert_array_equal(trainer.predict(data, with_targets=True)[1], Y)


@pytest.mark.parametrize(("data", "n_inputs"), [((X, (Y, X)), None), ((X, Y, X), 1)])
def test_several_targets_reach_the_loss_as_a_tuple(data, n_inputs):
    def loss(prediction, target):
        return F.cross_entropy(prediction, target[0]) + target[1].mean()

    trainer = toys.trainer(loss=td.Supervised(loss, n_inputs=n_inputs))
    expected = loss(mlp()(X), (Y, X)).item()
    assert trainer.evaluate(data, batch_size=5)["loss"] == pytest.approx(expected)


def test_the_weight_and_reduction_of_ones_own_loss_can_be_given():
    def masked(prediction, target):
        return prediction[target > 0].mean()

    mean = td.Supervised(masked, weight=lambda _, target: (target > 0).sum())
    total = td.Supervised(lambda prediction, _: prediction.sum(), reduction="sum")
    for task, expected in ((mean, masked(mlp()(X), Y)), (total, mlp()(X).sum())):
        found = toys.trainer(loss=task).evaluate((X, Y), batch_size=2)["loss"]
        assert found == pytest.approx(expected.item(), rel=1e-5)


def test_a_task_needs_no_target_and_its_logs_are_kept():
    def reconstruct(model, batch):
        return td.Output(F.mse_loss(model(batch), batch), logs={"size": batch.abs().mean()})

    trainer = toys.trainer(mlp(4), task=reconstruct)
    history = fit(trainer, X, X, batch_size=8)
    assert history.steps["size"].notna().all()
    for stage in ("train", "valid"):
        assert history.rows[0][f"{stage}_size"] == pytest.approx(X.abs().mean().item())
    np.testing.assert_allclose(trainer.predict(X), trainer.model(X).detach(), atol=1e-6)


def test_a_task_may_say_how_to_predict():
    class Labels:
        def __call__(self, model, batch):
            return F.cross_entropy(model(batch[0]), batch[1])

        def predict(self, model, batch):
            return model(batch).argmax(1)

    np.testing.assert_array_equal(toys.trainer(task=Labels()).predict(X), mlp()(X).argmax(1))


def test_a_batch_transform_also_serves_predict():
    class Double(td.Transform):
        def on_batch(self, batch, training):
            x, y = batch
            return 2 * x, y

    found = toys.trainer(callbacks=[Double()]).predict(X)
    np.testing.assert_allclose(found, mlp()(2 * X).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "data", "message"),
    [
        ({"loss": None}, (X, Y), "No loss was given"),
        ({"loss": None}, X, "No loss was given"),
        ({"loss": td.Supervised(ENTROPY, output=0)}, (X, Y), "Leave `output` out"),
        ({"loss": lambda p, t: p.mean()}, X, r"missing 1.*\(inputs, target\)"),
        ({"model": Wrapped(lambda net, x: {"a": net(x)})}, (X, Y), r"dict.*output=\.\.\."),
        ({"task": lambda model, x, y: 0}, (X, Y), r"task\(model, batch"),
        ({"task": lambda model, x: model(x).mean(), "metrics": "mae"}, X, "no prediction"),
        ({}, {"input": X, "y": Y, "label": Y}, "could be the target"),
    ],
)
def test_the_usual_mistakes_are_explained(arguments, data, message):
    trainer = toys.trainer(**arguments)
    with pytest.raises(td.TreadleError, match=message):
        fit(trainer, data, data)
    assert trainer.state.step == 0


def test_an_error_in_the_users_own_code_is_left_as_it_is():
    with pytest.raises(TypeError, match="has no len"):
        fit(toys.trainer(Wrapped(lambda net, x: len(3))), (X, Y))


def test_a_transform_that_returns_nothing_is_named():
    class Forgetful(td.Transform):
        def on_batch(self, batch, training):
            batch[0].mul_(2)

    with pytest.raises(td.ModelError, match=r"Forgetful\.on_batch gave None"):
        fit(toys.trainer(callbacks=[Forgetful()]), (X, Y))


@pytest.mark.parametrize("inputs", [{"x": X, "y": X}, (X, X)])
def test_predict_takes_inputs_grouped_as_in_training(inputs):
    class Unpack(td.Transform):
        def on_batch(self, batch, training):
            inputs, target = batch
            return inputs, target

    trainer = toys.trainer(Wrapped(lambda net, x, y=0: net(x + y)), callbacks=[Unpack()])
    fit(trainer, (inputs, Y))
    np.testing.assert_allclose(trainer.predict(inputs), trainer.model(X, X).detach(), atol=1e-6)


def test_the_texts_of_a_loader_are_one_input():
    loader = torch.utils.data.DataLoader([("some text", 1)] * 5, 2)
    trainer = toys.trainer(Wrapped(lambda net, texts: net(torch.ones(len(texts), 4))))
    fit(trainer, loader)
    assert trainer.predict(loader).shape == (5, 3)


def test_grouped_inputs_are_traced_whole(quick_compiler, compiles):
    trainer = toys.trainer(Wrapped(halves), compile=True)
    fit(trainer, ((LEFT, RIGHT), Y), ((LEFT, RIGHT), Y), epochs=2, batch_size=4)
    assert trainer.explain().startswith("whole step")
    assert len(compiles) == 1


def test_a_reset_after_the_class_axis_was_learnt():
    def loss(scores, target):
        return F.cross_entropy(scores.flatten(0, 1), target.flatten())

    data = X.view(11, 2, 4), Y.view(11, 2)
    trainer = toys.trainer(loss=loss, metrics="accuracy")
    first = fit(trainer, data, data).rows[-1]["valid_accuracy"]
    trainer.reset()
    assert fit(trainer, data, data).rows[-1]["valid_accuracy"] == first
