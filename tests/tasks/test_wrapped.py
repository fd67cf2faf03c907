import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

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


def test_a_loss_with_further_terms_keeps_its_weight_but_hides_the_padding():
    model, plain = tagger(), flattening()
    task = td.Supervised(lambda scores, tags: plain(scores, tags) + scores.square().mean())
    assert task(model, DATA).weight == len(DATA[1])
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
