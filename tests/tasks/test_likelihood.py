import math

import pytest
import torch
from torch import nn
from torch.distributions import Laplace, Normal

import treadle as td

X = torch.randn(21, 2, 3, generator=torch.Generator().manual_seed(0)) * 2


class Scaling(nn.Module):
    def __init__(self, wrap=lambda first, second: {"first": first, "rest": [second]}):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(-0.5))
        self.wrap = wrap

    def forward(self, x):
        each = torch.full((len(x),), 6 * math.log(2))
        return 2 * x * self.log_scale.exp(), self.wrap(6 * self.log_scale, each)


@pytest.mark.parametrize("batch_size", [1, 4, None])
@pytest.mark.parametrize("kind", [Normal, Laplace])
def test_a_flow_scores_as_the_density_that_it_stands_for(batch_size, kind):
    task = td.Likelihood(base=None if kind is Normal else kind(0.0, 1.0))
    results = td.Trainer(Scaling(), task=task).evaluate(X, batch_size=batch_size, per_sample=True)
    losses = -kind(0.0, math.exp(0.5) / 2).log_prob(X).sum((1, 2))
    assert results.pop("losses") == pytest.approx(losses.numpy(), rel=1e-5)
    loss = losses.mean().item()
    expected = {"loss": loss, "bits_per_dim": loss / 6 / math.log(2)}
    assert results == pytest.approx(
        expected | {"log_det/first": -3, "log_det/rest/0": 6 * math.log(2)}, rel=1e-5
    )


def test_dimensions_may_vary_or_be_divided_out_already():
    batch = torch.tensor([2.0, 12.0]), torch.tensor([1, 4])
    varying = td.Likelihood(lambda model, batch: -batch[0], dimensions=lambda batch: batch[1])
    divided = td.Likelihood(lambda model, batch: -batch[0] / batch[1], per_dimension=True)
    for task in (varying, divided):
        assert task(None, batch).logs["bits_per_dim"].item() == pytest.approx(2.5 / math.log(2))


def test_a_log_determinant_for_each_element_is_refused():
    with pytest.raises(td.ModelError, match=r"log_det has shape \(21, 2, 3\).* sum over"):
        td.Likelihood()(Scaling(lambda *_: X), X)


def test_it_compiles_and_its_bits_can_be_monitored(quick_compiler):
    histories = []
    for compile in (False, True):
        trainer = td.Trainer(Scaling(), task=td.Likelihood(), lr=0.1, compile=compile, seed=0)
        best = td.KeepBest("bits_per_dim")
        histories.append(trainer.fit(X, X, epochs=3, batch_size=7, callbacks=best, progress=False))
    assert trainer.explain().startswith("whole step")
    assert histories[1].steps.to_numpy() == pytest.approx(histories[0].steps.to_numpy(), rel=1e-4)


def test_a_base_follows_the_model_to_its_device_on_a_copy():
    base = torch.distributions.Independent(Normal(torch.zeros(3), 1, validate_args=False), 1, False)
    task = td.Likelihood(base=base)
    task.to(torch.device("meta"), torch.float32)
    assert task(lambda x: (x, 0.0), torch.zeros(2, 3, device="meta")).loss.is_meta
    assert base.base_dist.loc.is_cpu


def test_a_base_may_be_replaced_after_the_task_is_placed():
    task = td.Likelihood(base=torch.distributions.Normal(0.0, 1.0))
    task.to(torch.device("cpu"), torch.float32)
    task.base = torch.distributions.Normal(3.0, 2.0)
    model, batch = lambda x: (x, x.new_zeros(len(x))), torch.randn(4, 2)
    assert task(model, batch).loss == td.Likelihood(base=task.base)(model, batch).loss
