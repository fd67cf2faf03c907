from functools import partial

import pytest
import torch
import torch.nn.functional as F
from by_hand import assert_close, assert_tier, batches, fit, problem, trainer_for
from torch import nn

import treadle as td


def closure(model, x, y, clip):
    model.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    if clip is not None:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    return loss


@pytest.mark.parametrize(
    ("search", "clip", "accumulate", "compiled"),
    [
        (None, None, 1, False),
        ("strong_wolfe", None, 1, False),
        (None, 0.3, 1, False),
        ("strong_wolfe", 0.3, 2, False),
        ("strong_wolfe", 0.3, 2, True),
    ],
)
def test_lbfgs_matches_a_closure_loop(search, clip, accumulate, compiled, quick_compiler):
    model, twin, data = problem()
    options = {"max_iter": 3, "line_search_fn": search}
    recipe = td.Optimizer("lbfgs", **options)
    trainer = trainer_for(
        model, optimizer=recipe, clip=clip, accumulate=accumulate, compile=compiled
    )
    history = fit(trainer, data, epochs=2, batch_size=8)
    assert_tier(trainer, compiled, "model and loss")
    optimizer = torch.optim.LBFGS(twin.parameters(), 0.05, **options)
    losses = [
        optimizer.step(partial(closure, twin, x, y, clip)).item()
        for x, y in batches(data, 8 * accumulate) * 2
    ]
    assert_close(model, twin, 1e-6)
    assert history.step_columns()["loss"] == pytest.approx(losses)


def test_a_skipped_batch_leaves_the_search_and_the_average_as_they_were():
    model, twin, (x, y) = problem(12)
    x[5] = torch.nan
    pieces, sma = batches((x, y)), td.SMA()
    recipe = td.Optimizer("lbfgs", max_iter=3)
    trainer = trainer_for(model, optimizer=recipe, callbacks=[td.SkipNonFinite(), sma])
    trainer.fit(pieces, progress=False)
    trainer_for(twin, optimizer=recipe).fit(pieces[::2], progress=False)
    assert_close(model, twin, 0)
    assert sma.count == 2


def test_what_lbfgs_cannot_serve_is_refused():
    with pytest.raises(td.SettingError, match="LBFGS cannot work with precision='fp16'"):
        trainer_for(nn.Linear(1, 1), optimizer="lbfgs", precision="fp16")
    groups = td.Optimizer("lbfgs", groups={"bias": {"lr_scale": 0.5}})
    with pytest.raises(td.SettingError, match="parameter groups"):
        trainer_for(nn.Linear(1, 1), optimizer=groups)
