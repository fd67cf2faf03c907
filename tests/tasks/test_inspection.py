import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import treadle as td

TOKENS = torch.randint(6, (7, 5), generator=torch.Generator().manual_seed(0))
TAGS = (TOKENS % 3 + 1) * (torch.arange(5) < torch.tensor([5, 1, 0, 4, 2, 1, 3])[:, None])
DATA = TOKENS, TAGS
CLASS_WEIGHTS = torch.tensor([1.0, 5, 0.5, 2], dtype=torch.float64)


def tagger():
    torch.manual_seed(0)
    return nn.Embedding(6, 4).double()


def flattening(**options):
    criterion = nn.CrossEntropyLoss(ignore_index=0, **options)
    return lambda scores, tags: criterion(scores.transpose(0, 1).flatten(0, 1), tags.T.reshape(-1))


@given(
    batch_size=st.integers(1, 7),
    options=st.sampled_from([{}, {"reduction": "sum"}, {"weight": CLASS_WEIGHTS}]),
)
def test_a_flattening_loss_scores_the_whole_set_without_its_padding(batch_size, options):
    model, loss = tagger(), flattening(**options)
    found = td.Trainer(model, loss, metrics="accuracy").evaluate(DATA, batch_size=batch_size)
    right = (model(TOKENS).argmax(2) == TAGS)[TAGS != 0]
    expected = {"loss": loss(model(TOKENS), TAGS).item(), "accuracy": right.double().mean().item()}
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("options", [{}, {"weight": CLASS_WEIGHTS}])
def test_accumulation_equals_the_large_batch(compile, options, quick_compiler, tmp_path):
    model, reference, loss = tagger(), tagger(), flattening(**options)
    trainer = td.Trainer(
        model, loss, optimizer="sgd", lr=1, accumulate=3, compile=compile, run=tmp_path
    )
    trainer.fit(DATA, epochs=4, batch_size=2, shuffle=False, progress=False)
    for _ in range(4):
        (gradient,) = torch.autograd.grad(loss(reference(TOKENS), TAGS), reference.weight)
        reference.weight.data -= gradient
    torch.testing.assert_close(model.weight, reference.weight)
    assert trainer.explain().startswith("whole step") == compile


def test_a_loss_with_further_terms_still_hides_the_padding():
    model, plain = tagger(), flattening()
    task = td.Supervised(lambda scores, tags: plain(scores, tags) + scores.square().mean())
    task(model, DATA)
    assert task.ignore_index == 0


@pytest.mark.parametrize("compile", [False, True])
def test_an_ensemble_weighs_it_as_a_trainer_does(compile, quick_compiler):
    loss = flattening(weight=CLASS_WEIGHTS)
    fit = {"epochs": 3, "batch_size": 3, "shuffle": False, "progress": False}
    ensemble = td.Ensemble([tagger(), tagger()], loss, lr=0.1, compile=compile)
    expected = td.Trainer(tagger(), loss, lr=0.1).fit(DATA, **fit).rows[-1]["train_loss"]
    found = [history.rows[-1]["train_loss"] for history in ensemble.fit(DATA, **fit)]
    assert found == pytest.approx([expected] * 2)
    assert "member by member" not in ensemble.explain()


COLUMNS = {
    "squeezes": (lambda p, y: ((p.squeeze(1) - y) / y).abs().mean(), False),
    "unsqueezes": (lambda p, y: (p - y[:, None]).square().mean(), False),
    "ranks pairs": (lambda p, y: ((p.T - p) * (y[:, None] - y).sign()).relu().mean(), False),
    "takes all pairs": (lambda p, y: (p - y[None]).abs().min(1).values.mean(), False),
    "broadcasts": (lambda p, y: ((p - y) / y).abs().mean(), True),
    "broadcasts in torch": (lambda p, y: F.huber_loss(p.exp(), y.log()), True),
    "fails in torch": (lambda p, y: F.binary_cross_entropy_with_logits(p, y / 9), True),
    "broadcasts a selection": (lambda p, y: (p[:5] - y[:5]).square().mean(), True),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_target_is_aligned_only_for_a_loss_that_is_seen_to_broadcast(name):
    (loss, aligned), calls = COLUMNS[name], []
    model, x, y = nn.Linear(2, 1), torch.randn(8, 2), torch.rand(8) + 5

    def counted(prediction, target):
        calls.append(None)
        return loss(prediction, target)

    found = td.Trainer(model, counted).evaluate((x, y))["loss"]
    assert found == pytest.approx(loss(model(x), y[:, None] if aligned else y).item())
    assert len(calls) == 1


@pytest.mark.parametrize(
    "loss",
    [
        lambda s, y: F.cross_entropy(s[:, :-1].mT, y[:, 1:]),
        lambda s, y: F.nll_loss(s[..., :-1, :].flatten(0, 1), y[..., 1:].contiguous().view(-1)),
        lambda s, y: -s[:, :-1].log_softmax(2).gather(2, y[:, 1:].unsqueeze(2)).mean(),
    ],
)
def test_metrics_score_the_next_token_if_the_loss_does(loss):
    model = tagger()
    found = td.Trainer(model, loss, metrics="accuracy").evaluate(DATA, batch_size=3)["accuracy"]
    assert found == pytest.approx((model(TOKENS)[:, :-1].argmax(2) == TAGS[:, 1:]).double().mean())


@pytest.mark.parametrize(
    ("loss", "threshold"),
    [
        (lambda p, y: 2 * F.binary_cross_entropy_with_logits(p[:, 0], y), 0),
        (lambda p, y: -(y * F.logsigmoid(p[:, 0]) + (1 - y) * F.logsigmoid(-p[:, 0])).mean(), 0),
        (lambda p, y: 2 * F.binary_cross_entropy(p.flatten(), y), 0.5),
    ],
)
def test_metrics_take_a_score_for_what_the_loss_takes_it(loss, threshold):
    x, y, model = torch.rand(20, 1), (torch.rand(20) < 0.7).float(), nn.PReLU()
    found = td.Trainer(model, loss, metrics="accuracy").evaluate((x, y), batch_size=8)["accuracy"]
    assert found == pytest.approx(((x[:, 0] > threshold) == y).double().mean().item())


def perfect(shape):
    """A model that scores 4 classes on the last axis without fault, and its data."""
    tags = torch.randint(4, shape, generator=torch.Generator().manual_seed(0))
    return nn.Embedding.from_pretrained(9 * torch.eye(4), freeze=False), (tags, tags)


LAST_AXIS = [
    lambda s, y: F.cross_entropy(s.view(-1, 4), y.view(-1)),
    lambda s, y: F.cross_entropy(s.mT.contiguous() / 2, y),
    lambda s, y: F.cross_entropy(s[y > 0], y[y > 0]),
    lambda s, y: F.nll_loss(s.transpose(0, 1).reshape(-1, 4).log_softmax(-1), y.T.flatten()),
    lambda s, y: -s.log_softmax(dim=2).gather(2, y[..., None]).mean(),
    lambda s, y: sum(F.cross_entropy(s[:, at], y[:, at]) for at in range(4)),
]


@pytest.mark.parametrize("loss", LAST_AXIS)
@pytest.mark.parametrize("turned", [False, True])
def test_the_loss_shows_which_of_two_equal_axes_holds_the_classes(loss, turned):
    model, data = perfect((8, 4))
    if turned:
        model.register_forward_hook(lambda _, inputs, scores: scores.mT.contiguous())
    metrics = ["accuracy", "top1", "auroc", MulticlassAccuracy(4)]
    task = td.Supervised(lambda s, y: loss(s.mT.contiguous() if turned else s, y), scores="logits")
    found = td.Trainer(model, task).evaluate(data, batch_size=4, metrics=metrics)
    assert list(found.values())[1:] == pytest.approx([1] * 4)


@pytest.mark.parametrize("length", [4, 5])
def test_a_carried_loss_shows_the_class_axis_too(length):
    embedding, (tags, _) = perfect((8, length))

    class Model(nn.Module):
        def forward(self, ids, labels):
            scores = self.embedding(ids.roll(-1, 1))
            loss = F.cross_entropy(scores[:, :-1].reshape(-1, 4), labels[:, 1:].flatten())
            return {"loss": loss, "logits": scores}

    model = Model()
    model.embedding = embedding
    found = td.Trainer(model, metrics="accuracy").evaluate({"ids": tags, "labels": tags})
    assert found["accuracy"] == 1


def test_a_class_axis_that_nothing_shows_is_asked_for():
    def loss(scores, tags):
        return (scores - F.one_hot(tags, 4)).square().mean()

    model, data = perfect((8, 4))
    with pytest.raises(td.SettingError, match="class_axis=-1"):
        td.Trainer(model, loss, metrics="accuracy").evaluate(data)
    told = td.Trainer(model, td.Supervised(loss, class_axis=-1), metrics="accuracy")
    assert told.evaluate(data)["accuracy"] == 1
    batches = [data, perfect((8, 3))[1]]
    assert td.Trainer(model, loss, metrics="accuracy").evaluate(batches)["accuracy"] == 1
