from functools import partial

import pytest
import torch
import torch.nn.functional as F
import toys
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from toys import Wrapped, classes, fit, mlp, weights

import treadle as td

X, Y = classes(13)


@given(
    labels=st.lists(st.integers(0, 2), min_size=12, max_size=12),
    batch_size=st.integers(1, 13),
    options=st.fixed_dictionaries(
        {},
        optional={
            "weight": st.sampled_from([torch.tensor([1.0, 5, 0.5]), torch.tensor([0.0, 1, 2])]),
            "ignore_index": st.just(2),
            "reduction": st.just("sum"),
            "label_smoothing": st.just(0.1),
        },
    ),
    as_module=st.booleans(),
)
def test_a_class_loss_is_that_of_the_whole_set(labels, batch_size, options, as_module):
    y = torch.tensor([*labels, 1])
    loss = nn.CrossEntropyLoss(**options) if as_module else partial(F.cross_entropy, **options)
    expected = pytest.approx(loss(mlp()(X), y).item(), rel=1e-5)
    trainer = toys.trainer(loss=loss, optimizer="sgd", lr=1e-12)
    assert trainer.evaluate((X, y), batch_size=batch_size)["loss"] == expected
    assert fit(trainer, (X, y), batch_size=batch_size).rows[0]["train_loss"] == expected


@pytest.mark.parametrize(
    "loss",
    [
        F.mse_loss,
        nn.L1Loss(reduction="sum"),
        partial(F.huber_loss, delta=0.1),
        nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2, 3])),
        nn.KLDivLoss(reduction="batchmean"),
        F.cross_entropy,
    ],
)
def test_other_losses_are_those_of_the_whole_set(loss):
    y = X[:, :3].softmax(1)
    found = toys.trainer(loss=loss).evaluate((X, y), batch_size=4)["loss"]
    assert found == pytest.approx(loss(mlp()(X), y).item(), rel=1e-5)


def test_class_weights_take_the_type_of_the_model():
    loss = partial(F.cross_entropy, weight=torch.tensor([1.0, 2, 3], dtype=torch.float64))
    expected = loss(mlp()(X).double(), Y).item()
    assert toys.trainer(loss=loss).evaluate((X, Y))["loss"] == pytest.approx(expected)


COLUMN_LOSSES = {
    "torch": (F.mse_loss, F.mse_loss),
    "own": (lambda p, t: ((p - t) ** 2).mean(), F.mse_loss),
    "own around torch": (lambda p, t: F.l1_loss(p, t), F.l1_loss),
    "own, strict": (
        lambda p, t: F.binary_cross_entropy_with_logits(p, t),
        F.binary_cross_entropy_with_logits,
    ),
    "own that aligns": (lambda p, t: F.mse_loss(p.flatten(), t.flatten()), F.mse_loss),
}


@pytest.mark.parametrize("name", COLUMN_LOSSES)
@pytest.mark.parametrize("flat_output", [False, True])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_column_is_aligned_with_a_vector(name, flat_output, batch_size):
    loss, reference = COLUMN_LOSSES[name]
    y = (X[:, 0] > 0).float()
    model = Wrapped(lambda net, x: net(x)[:, 0], mlp(1)) if flat_output else mlp(1)
    data = X, y[:, None] if flat_output else y
    found = toys.trainer(model, loss).evaluate(data, batch_size=batch_size)["loss"]
    assert found == pytest.approx(reference(mlp(1)(X)[:, 0], y).item())


def test_a_loss_that_squeezes_for_itself_is_left_alone():
    trainer = toys.trainer(mlp(1), lambda p, t: ((p[:, 0] - t) ** 2).mean())
    expected = F.mse_loss(mlp(1)(X)[:, 0], X[:, 0]).item()
    assert trainer.evaluate((X, X[:, 0]), batch_size=4)["loss"] == pytest.approx(expected)


def test_narrow_labels_serve_a_loss_of_ones_own():
    trainer = toys.trainer(loss=lambda p, t: F.cross_entropy(p, t))
    assert trainer.evaluate((X, Y.int())) == trainer.evaluate((X, Y))


@pytest.mark.parametrize(
    ("outputs", "loss", "target", "message"),
    [
        (3, F.mse_loss, X[:, :1], r"shape \(13, 3\) and the target \(13, 1\)"),
        (13, F.l1_loss, X[:, 0], "element by element"),
        (1, F.cross_entropy, Y, "binary_cross_entropy_with_logits"),
        (3, F.cross_entropy, X[:, :2], "one class index for each sample"),
        (1, F.binary_cross_entropy_with_logits, Y * 0 + 2, "holds 2.*0 and 1"),
        (3, nn.CrossEntropyLoss(reduction="none"), Y, "must be one number"),
        (3, lambda p, t: F.cross_entropy(p, t).item(), Y, r"without \.item\(\)"),
        (3, lambda p, t: F.cross_entropy(p.detach(), t), Y, "does not depend"),
    ],
)
def test_a_loss_that_does_not_fit_is_explained(outputs, loss, target, message):
    trainer = toys.trainer(mlp(outputs), loss)
    with pytest.raises(td.TreadleError, match=message):
        fit(trainer, (X, target))
    assert torch.equal(weights(trainer.model), weights(mlp(outputs)))


@pytest.mark.parametrize(
    ("outputs", "loss", "target"),
    [
        (3, partial(F.cross_entropy, weight=torch.tensor([1.0, 2, 3])), Y.int()),
        (1, lambda p, t: ((p - t) ** 2).mean(), Y.short()),
    ],
)
def test_losses_are_traced_whole(outputs, loss, target, quick_compiler):
    compiled, eager = (toys.trainer(mlp(outputs), loss, compile=way) for way in (True, False))
    for trainer in (compiled, eager):
        fit(trainer, (X, target), (X, target), epochs=2, batch_size=5)
    assert compiled.explain().startswith("whole step")
    torch.testing.assert_close(weights(compiled.model), weights(eager.model), atol=1e-5, rtol=0)


@pytest.mark.parametrize("batch_size", [1, 2, 5])
@pytest.mark.parametrize(
    "loss", [lambda p, t: ((p - t) ** 2).mean(), lambda p, t: ((p[..., 0] - t) ** 2).mean()]
)
def test_sequences_are_aligned_too(loss, batch_size):
    x, y = torch.randn(5, 5, 4), torch.randn(5, 5)
    found = toys.trainer(mlp(1), loss).evaluate((x, y), batch_size=batch_size)["loss"]
    assert found == pytest.approx(F.mse_loss(mlp(1)(x)[..., 0], y).item())


def test_a_subclass_that_only_sets_options_is_understood():
    class Weighted(nn.CrossEntropyLoss):
        def __init__(self):
            super().__init__(torch.tensor([1.0, 5, 9]))

    found = toys.trainer(loss=Weighted()).evaluate((X, Y), batch_size=3)["loss"]
    assert found == pytest.approx(Weighted()(mlp()(X), Y).item())


class Pooled(nn.Module):
    """Has a row for each group, as a network that classifies graphs does."""

    def __init__(self, outputs):
        super().__init__()
        self.linear = nn.Linear(3, outputs)

    def forward(self, x, groups):
        x = self.linear(x)
        return x.new_zeros(int(groups.max()) + 1, x.shape[1]).index_add(0, groups, x)


@pytest.mark.parametrize(("loss", "outputs"), [(F.cross_entropy, 2), (F.mse_loss, 1)])
@pytest.mark.parametrize("counts", [(3, 3, 3), (3, 4, 5, 6)], ids=["fixed", "varying"])
def test_rows_that_depend_on_the_data_compile_and_are_checked(
    loss, outputs, counts, quick_compiler
):
    def batch(groups, targets):
        return (torch.randn(9, 3), torch.arange(9) % groups), torch.randint(2, (targets,))

    batches = [batch(count, count) for count in counts]
    trainer = td.Trainer(Pooled(outputs), loss, compile=True)
    trainer.fit(batches, progress=False)
    assert trainer.explain().startswith("whole step"), trainer.explain()
    for groups in 2, 4:
        with pytest.raises((RuntimeError, td.DataError)):
            trainer.fit([*batches, *batches, batch(groups, 3)], progress=False)
