"""An optimizer never leaves non-finite weights, whatever its settings."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td
from treadle.optim.overflow import overflow_risk

X = torch.linspace(-1, 1, 16).reshape(8, 2) * torch.tensor([1.0, 0.0])  # One gradient is zero.
DATA = X, 3 * X[:, :1] + 1


def line(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Linear(2, 1).to(dtype)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("optimizer", "dtype", "scale", "cause"),
    [
        (td.Optimizer("adam", eps=0), torch.float32, 1, "eps=0 is too small for float32"),
        (lambda p: torch.optim.RMSprop(p), torch.float16, 1, "eps=1e-08 is too small for float16"),
        (td.Optimizer("sgd", lr=1e30), torch.float32, 1e12, r"lr=1e\+30 is very large"),
        (td.Optimizer(groups={"bias": {"betas": (1.0, 0.9)}}), torch.float32, 1, "betas=.* below"),
    ],
)
def test_the_update_is_refused_and_nothing_of_it_is_saved(
    optimizer, dtype, scale, cause, compile, tmp_path, quick_compiler
):
    model, run = line(dtype), td.Run(tmp_path, save_every=1)
    trainer = td.Trainer(model, F.mse_loss, optimizer=optimizer, compile=compile, run=run)
    with pytest.raises(td.NonFiniteError, match=f"Step 1 was not applied.*{cause}") as caught:
        trainer.fit((X, DATA[1] * scale), epochs=3, progress=False)
    assert caught.value.origin == "optimizer"
    torch.testing.assert_close(model.state_dict(), line(dtype).state_dict(), rtol=0, atol=0)
    assert not trainer.optimizer.state
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_risky_setting_that_does_no_harm_trains_as_torch_does(quick_compiler):
    x, model = torch.randn(8, 2), line()
    reference = copy.deepcopy(model)
    trainer = td.Trainer(model, F.mse_loss, optimizer=td.Optimizer("adam", eps=0), compile=True)
    trainer.fit((x, DATA[1]), epochs=3, progress=False)
    optimizer = torch.optim.Adam(reference.parameters(), eps=0)
    for _ in range(3):
        optimizer.zero_grad()
        F.mse_loss(reference(x), DATA[1]).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("name", ["adamw", "rmsprop", "adagrad", "nadam"])
def test_float16_weights_get_an_eps_that_they_can_hold(name):
    trainer = td.Trainer(line(torch.float16), F.mse_loss, optimizer=name, lr=0.01)
    losses = trainer.fit(DATA, epochs=5, progress=False).steps["loss"]
    assert losses.is_monotonic_decreasing
    assert trainer.optimizer.defaults["eps"] == 1e-4


def test_settings_that_can_never_work_are_refused():
    with pytest.raises(td.SettingError, match=r"lr=1e\+39 is infinite in float32"):
        td.Trainer(line(), F.mse_loss, lr=1e39)
    with pytest.raises(td.SettingError, match=r"lr=100000 is infinite in float16"):
        td.Trainer(line(torch.float16), F.mse_loss).fit(DATA, lr=1e5)
    with pytest.raises(td.SettingError, match="momentum must stay below 1"):
        td.OneCycle(max_momentum=1.0)


def test_the_last_move_of_a_search_is_checked():
    optimizer = td.Optimizer("lbfgs", max_iter=1, lr=1e9)
    model = line()
    trainer = td.Trainer(model, F.mse_loss, optimizer=optimizer, callbacks=[td.SkipNonFinite()])
    trainer.optimizer.register_step_post_hook(lambda *_: model.bias.data.fill_(torch.nan))
    assert trainer.fit(DATA, progress=False).rows[0]["skipped"] == 1
    torch.testing.assert_close(model.state_dict(), line().state_dict())


def test_a_risky_member_leaves_the_others_vectorised():
    ensemble = td.Ensemble([line(), line(), line()], F.l1_loss, lr=[1e30, 0.1, 0.2])
    with pytest.warns(td.TreadleWarning, match="Member 0 diverged"):
        ensemble.fit(DATA, epochs=3, batch_size=2, progress=False)
    assert "vectorised" in ensemble.explain()
    assert all(parameter.isfinite().all() for parameter in ensemble.models[0].parameters())


@pytest.mark.parametrize("optimizer", ["adam", lambda parameters: torch.optim.Adam(parameters)])
def test_frozen_half_weights_change_nothing_for_the_rest(optimizer):
    model = line()
    model.frozen = nn.Parameter(torch.ones(2).half(), requires_grad=False)
    built = td.Trainer(model, F.mse_loss, optimizer=optimizer).optimizer
    assert (built.param_groups[0]["eps"], overflow_risk(built)) == (1e-8, None)
