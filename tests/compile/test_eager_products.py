import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td
from treadle.compile import eager_products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def products(monkeypatch):
    calls, linear = [], eager_products.onednn_linear()
    monkeypatch.setattr(eager_products, "blas_is_slow", lambda: True)
    monkeypatch.setattr(
        eager_products, "onednn_linear", lambda: lambda *a: calls.append(a) or linear(*a)
    )
    return calls


def fit(model, rows, compile="auto", steps=3, run=None):
    x = torch.randn(rows, 1024, generator=torch.Generator().manual_seed(0))
    trainer = td.Trainer(model, F.mse_loss, optimizer="sgd", compile=compile, seed=0, run=run)
    trainer.fit((x, x.roll(1, 1)), steps=steps, batch_size=None, progress=False)
    return model.state_dict()


def wide(activations=1):
    torch.manual_seed(0)
    between = [nn.Tanh() for _ in range(activations)]
    return nn.Sequential(nn.Linear(1024, 1024), *between, nn.Linear(1024, 1024, bias=False))


def test_only_rounding_changes_and_not_under_compile_false(products):
    model = wide()
    wanted = fit(copy.deepcopy(model), 512, compile=False)
    assert not products
    torch.testing.assert_close(fit(model, 512), wanted, rtol=0, atol=1e-7)
    assert len(products) == 3 * 5  # Two forwards, and the gradients of two weights and an input.


def test_it_ends_after_an_update_that_gains_nothing(products, tmp_path):
    fit(wide(50), 64, steps=2, run=tmp_path)
    resumed = fit(wide(50), 64, steps=4, run=td.Run(tmp_path, resume=True))
    assert len(products) == 5
    torch.testing.assert_close(resumed, fit(wide(50), 64, steps=4), rtol=0, atol=0)
