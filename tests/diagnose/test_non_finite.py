import math
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from torch import nn
from toys import Apply, classes, mlp

import treadle as td


class OwnAdamW(torch.optim.AdamW):
    """Keeps a compiled fit in the middle tier."""


TIERS = {"eager": {}, "step": {"compile": True}, "model": {"compile": True, "optimizer": OwnAdamW}}


def failure(trainer, data=None, **arguments):
    arguments = {"epochs": 200, "batch_size": 4} | arguments
    with pytest.raises(td.NonFiniteError) as caught:
        toys.fit(trainer, classes(24) if data is None else data, **arguments)
    assert caught.value.step == trainer.state.step + 1
    assert f"Step {caught.value.step} " in str(caught.value) or "in a row" in str(caught.value)
    return caught.value


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("dataset", [False, True])
@pytest.mark.parametrize("side", ["input", "target"])
def test_a_bad_row_is_named(side, dataset, accumulate):
    x, y = torch.randn(50, 4), torch.randn(50, 3)
    (x if side == "input" else y)[37, 1] = math.nan
    data = list(zip(x, y, strict=True)) if dataset else (x, y)
    error = failure(
        toys.trainer(loss=F.mse_loss, accumulate=accumulate), td.Batches(data) if dataset else data
    )
    assert (error.origin, error.rows) == (side, [37])
    assert f"the {side} holds NaN or infinite values in row 37 " in str(error)
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)


def test_a_bad_row_is_named_behind_a_frozen_backbone():
    x, y = classes()
    x[17] = math.nan
    trainer = toys.trainer()
    trainer.freeze(except_="2")
    assert failure(trainer, (x, y)).rows == [17]


def test_of_a_loader_the_batch_is_named():
    x, y = classes()
    x[9] = -math.inf
    error = failure(toys.trainer(), toys.batches((x, y), 4), batch_size="auto")
    assert (error.origin, error.rows) == ("input", None)
    assert "batch 3 of the epoch" in str(error)


def test_gaps_and_masks_that_the_model_handles_are_not_blamed():
    x, y = classes()
    x[:, 0] = math.nan
    mask = Apply(lambda x: x.masked_fill(torch.arange(4) == 1, -math.inf))
    overflow = Apply(lambda x: (1000 * x).exp())
    model = toys.Wrapped(
        lambda net, x: net(x.nan_to_num()), nn.Sequential(mask, nn.Softmax(1), overflow, mlp())
    )
    error = failure(toys.trainer(model), (x, y))
    assert (error.origin, error.name) == ("module", "net.2")


def test_a_logarithm_of_zero_is_blamed_and_not_the_layer_after_it():
    error = failure(toys.trainer(mlp(3, nn.ReLU(), Apply(torch.log), nn.Linear(8, 8))))
    assert (error.origin, error.name) == ("module", "2")


def test_a_bad_weight_is_mentioned():
    model = mlp()
    model[2].bias.data[0] = math.nan
    assert "'2' (Linear), whose 'bias' is itself not finite" in str(failure(toys.trainer(model)))


@pytest.mark.parametrize(
    "settings", [{}, {"clip": 1.0}, {"optimizer": "lbfgs"}, {"precision": "bf16"}]
)
def test_an_infinite_gradient_is_traced_to_the_parameter_nearest_the_loss(settings):
    model = mlp(3, nn.Linear(8, 8), Apply(lambda x: (x - x.detach()).sqrt()))
    error = failure(toys.trainer(model, **settings))
    assert (error.origin, error.name) == ("gradient", "1.bias")


def test_the_loss_a_buffer_and_a_transform():
    assert failure(toys.trainer(loss=lambda output, _: output.log().mean())).origin == "loss"

    x, y = classes()
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    error = failure(toys.trainer(model), (x * 1e20, y))
    assert (error.origin, error.name) == ("buffer", "0.running_var")

    class Logarithm(td.Transform):
        def on_batch(self, batch, training):
            return batch[0].log(), batch[1]

    assert failure(toys.trainer(callbacks=[Logarithm()])).origin == "transform"


def unlucky():
    """Each of four layers fails only when dropout takes all that it sees."""
    blocks = [
        nn.Sequential(nn.Dropout(0.35), Apply(lambda x: x / x.abs().sum(1, True)), nn.Linear(8, 8))
        for _ in range(4)
    ]
    return mlp(3, *blocks)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_fault_that_depends_on_the_draws(seed, accumulate):
    model, seen = unlucky(), []
    for name, module in model.named_modules():
        module.register_forward_hook(
            lambda _, __, out, name=name: None if out.isfinite().all() else seen.append(name)
        )
    error = failure(toys.trainer(model, seed=seed, accumulate=accumulate), epochs=2000)
    assert (error.origin, error.name) == ("module", seen[0])
    assert "other draws" not in str(error)


@pytest.mark.parametrize(("tier", "accumulate"), [("step", 1), ("step", 2), ("model", 1)])
def test_the_draws_of_a_compiled_step(tier, accumulate, either_compiler):
    model = mlp(3, nn.Dropout(0.35), Apply(lambda x: x / x.abs().sum(1, True)))
    trainer = toys.trainer(model, accumulate=accumulate, **TIERS[tier])
    error = failure(trainer, epochs=2000)
    assert error.step > 1
    assert (error.origin, error.name) == ("module", "2")
    assert "other draws" not in str(error)
    assert trainer.explain().startswith("whole" if tier == "step" else "model")


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_the_draws_of_python_and_numpy(draw):
    error = failure(toys.trainer(mlp(3, Apply(lambda x: x / float(draw() > 0.01)))))
    assert (error.origin, error.name) == ("module", "1")


def test_the_draws_are_recovered_however_many_an_update_makes():
    def fail_rarely(x):
        torch.rand(random.randrange(50))
        return x / (torch.rand(()) > 0.02)

    error = failure(toys.trainer(mlp(3, Apply(fail_rarely))))
    assert (error.origin, error.name) == ("module", "1")
    assert "other draws" not in str(error)


def test_a_private_generator_is_said_to_give_other_draws():
    generator, reference = np.random.default_rng(0), np.random.default_rng(0)
    error = failure(toys.trainer(mlp(3, Apply(lambda x: x * generator.random() / 0))))
    assert (error.origin, error.name) == ("module", "1")
    assert "in a replay with other draws" in str(error)
    assert generator.random() == reference.random(2)[1]


def test_a_fault_that_does_not_come_again_is_not_guessed_at():
    calls = iter(range(100))
    error = failure(
        toys.trainer(mlp(3, Apply(lambda x: x * (math.nan if next(calls) == 2 else 1))))
    )
    assert (error.step, error.origin, error.name) == (3, "unknown", None)
    assert "the loss is nan. The origin is unknown, as a replay did not fail" in str(error)


@pytest.mark.parametrize("tier", ["eager", "step"])
def test_the_search_leaves_no_trace(tier, quick_compiler, monkeypatch):
    def fail():
        x, y = classes(24)
        x[13] = math.nan
        model = mlp(3, nn.BatchNorm1d(8), nn.Dropout())
        trainer = toys.trainer(model, callbacks=[td.EMA(0.9)], clip=1.0, **TIERS[tier])
        error = failure(trainer, (x, y), shuffle=False)
        assert not any(module._forward_hooks for module in model.modules())
        names = ["model", "unlisted", "optimizer", "transforms", "random"]
        return error, _listed(trainer.state_dict(names))

    error, searched = fail()
    assert error.rows == [13]
    monkeypatch.setattr("treadle.diagnose.non_finite.Replay", None)
    error, untouched = fail()
    assert searched == untouched
    assert "holds NaN or infinite values. The origin is unknown, as a replay raised" in str(error)


def _listed(state):
    return td.nested.map_leaves(lambda array: array.tolist(), state, (torch.Tensor, np.ndarray))


def test_a_later_phase_is_replayed_after_the_update_of_the_one_before():
    model = nn.ModuleDict({"a": nn.Linear(1, 1), "b": nn.Linear(1, 1), "root": Apply(torch.sqrt)})
    model.a.bias.data.fill_(2.5)  # Each step takes 1 off.
    task = td.Phases(
        first=td.Phase(lambda model, x: model.a.bias.sum(), "a"),
        second=td.Phase(lambda model, x: model.b(model.root(model.a.bias)).sum(), "b"),
    )
    error = failure(toys.trainer(model, task=task, optimizer="sgd", lr=1), torch.zeros(8, 1))
    assert (error.step, error.origin, error.name, error.phase) == (3, "module", "root", "second")
    assert model.a.bias.item() == 0.5


def test_too_many_skips_name_the_origin_too():
    model = mlp(3, Apply(lambda x: x * math.inf), nn.Linear(8, 8))
    error = failure(toys.trainer(model, callbacks=[td.SkipNonFinite(2)]))
    assert (error.origin, error.name) == ("module", "1")
