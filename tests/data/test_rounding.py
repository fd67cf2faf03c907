import copy

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle as td

X = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))
START = 1.7e9
TIMES = START + torch.arange(16, dtype=torch.float64)
FORMS = {
    "arrays": lambda x, y: (x.double().numpy(), y.numpy()),
    "dict": lambda x, y: {"input": x.double(), "y": pd.Series(y.numpy())},
    "loader": lambda x, y: DataLoader(TensorDataset(x.double(), y), 16),
    "batches": lambda x, y: [(x.double().numpy(), y.numpy())],
}


def assert_trains_as_a_plain_loop(loss, data, target, **options):
    reference = copy.deepcopy(model := nn.Linear(3, 1))
    trainer = td.Trainer(model, loss, optimizer="sgd", lr=0.01, **options)
    trainer.fit(data, epochs=4, shuffle=False, progress=False)
    optimizer = torch.optim.SGD(reference.parameters(), 0.01)
    for _ in range(4):
        optimizer.zero_grad()
        loss(reference(X), target).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def elapsed(prediction, times):
    return F.mse_loss(prediction[:, 0], (times - START).float())


@pytest.mark.parametrize("form", FORMS)
def test_a_loss_of_your_own_gets_float64_targets_unrounded(form):
    assert_trains_as_a_plain_loop(elapsed, FORMS[form](X, TIMES), TIMES)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("inner", [F.mse_loss, F.huber_loss, F.binary_cross_entropy, torch.dot])
def test_a_loss_that_needs_one_type_gets_it(inner, compile, quick_compiler):
    def loss(prediction, target):
        return inner(prediction[:, 0].sigmoid(), target)

    y = torch.rand(16, dtype=torch.float64)
    assert_trains_as_a_plain_loop(loss, FORMS["arrays"](X, y), y.float(), compile=compile)


def test_scaling_the_inputs_leaves_the_target_unrounded():
    trainer = td.Trainer(nn.Linear(3, 1), elapsed, callbacks=td.Standardize())
    trainer.fit((X, TIMES), progress=False)
    expected = elapsed(torch.from_numpy(trainer.predict(X)), TIMES).item()
    assert trainer.evaluate((X, TIMES))["loss"] == pytest.approx(expected)


def test_a_target_that_must_be_rounded_is_not_ruined_in_silence():
    trainer = td.Trainer(nn.Linear(3, 1), lambda p, y: p[:, 0] @ (y - START))
    with pytest.raises(td.DataError, match="inside the loss"):
        trainer.evaluate((X, TIMES))


def test_the_last_input_of_predict_is_no_target():
    model = nn.Bilinear(3, 3, 1)
    found = td.Trainer(model, elapsed).predict((X.double(), X.double()))
    np.testing.assert_allclose(found, model(X, X).detach(), atol=1e-6)


def test_an_array_may_be_both_input_and_target():
    x, model = X.double(), nn.Linear(3, 3)
    trainer = td.Trainer(model, lambda p, y: (p - y).square().mean())
    for data in (x, x), [(x, x)]:
        assert trainer.evaluate(data)["loss"] == pytest.approx(F.mse_loss(model(X), X).item())


@pytest.mark.parametrize("form", ["arrays", "loader", "batches"])
def test_a_task_is_asked_before_its_values_are_ruined(form):
    def task(model, batch):
        return elapsed(model(batch[0].float()), batch[1])

    trainer = td.Trainer(model := nn.Linear(3, 1), task=task)
    trainer.evaluate(FORMS[form](X, START * X[:, 0].double().exp()))
    with pytest.raises(td.DataError, match="takes_float64"):
        trainer.evaluate(FORMS[form](X, TIMES))
    task.takes_float64 = True
    found = trainer.evaluate(FORMS[form](X, TIMES))["loss"]
    assert found == pytest.approx(elapsed(model(X), TIMES).item())


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_integers_that_a_mixed_table_would_round_are_refused(library):
    module = pytest.importorskip(library)
    make = module.table if library == "pyarrow" else module.DataFrame
    trainer = td.Trainer(nn.PReLU(), F.mse_loss)
    columns = {"size": np.ones(2), "id": np.array([7, 2**24 + 1])}
    for data in make(columns), [(make(columns),)]:
        with pytest.raises(td.DataError, match=r"Column 'id' .* 16777217"):
            trainer.predict(data)
    assert trainer.predict(make(columns | {"id": np.array([7, 2**25])}))[1, 1] == 2**25
    assert td.Trainer(nn.PReLU().double(), F.mse_loss).predict(make(columns))[1, 1] == 2**24 + 1
