import numpy as np
import pytest
import torch
from by_hand import assert_close, assert_tier, fit, problem, trainer_for, updates

import treadle as td


@pytest.mark.parametrize("compiled", [False, True])
def test_skipped_batches_leave_only_a_count(compiled, quick_compiler):
    model, twin, (x, y) = problem(24, norm=True)
    kept = [row for row in range(24) if row // 4 not in (2, 4)]
    x[9], y[17] = torch.nan, torch.inf
    trainer = trainer_for(model, callbacks=[td.SkipNonFinite(limit=1)], compile=compiled)
    row = fit(trainer, (x, y)).rows[0]
    assert_tier(trainer, compiled)
    losses = list(updates(twin, torch.optim.AdamW(twin.parameters(), 0.05), (x[kept], y[kept])))
    assert_close(model, twin)
    assert (row["step"], row["skipped"]) == (4, 2)
    assert row["train_loss"] == pytest.approx(np.mean(losses))


def test_one_skip_too_many_in_a_row_raises_even_across_epochs():
    model, twin, (x, y) = problem(8)
    trainer = trainer_for(model, callbacks=[td.SkipNonFinite(limit=3)])
    with pytest.raises(td.NonFiniteError, match=r"4 updates in a row.*allows 3"):
        fit(trainer, (x * torch.nan, y), epochs=5)
    assert_close(model, twin, 0)
    assert fit(trainer, (x * torch.nan, y)).rows[-1]["skipped"] == 2  # A new fit counts anew.


def test_the_streak_is_in_the_state():
    model, _, (x, y) = problem(8)
    skipper, resumed = td.SkipNonFinite(2), td.SkipNonFinite(2)
    trainer = trainer_for(model, callbacks=[skipper])
    fit(trainer, (x * torch.nan, y))
    resumed.load_state_dict(skipper.state_dict())
    with pytest.raises(td.NonFiniteError, match="3 updates in a row"):
        resumed.on_non_finite(trainer)


class Centred(torch.nn.Module):
    """A loss that keeps a running mean."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(1).double())

    def forward(self, prediction, target):
        self.centre.lerp_(prediction.detach().mean(0), 0.5)
        return (prediction - self.centre - target).square().mean()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_skipped_batch_leaves_the_buffers_of_the_loss_alone(compiled, quick_compiler):
    model, twin, (x, y) = problem(24)
    kept = [row for row in range(24) if row // 4 != 2]
    x[9] = torch.nan
    loss, other = Centred(), Centred()
    trainer = trainer_for(model, loss, callbacks=[td.SkipNonFinite()], compile=compiled)
    fit(trainer, (x, y[:, 0]))  # Nor does finding out whether it aligns such a target.
    assert_tier(trainer, compiled)
    list(updates(twin, torch.optim.AdamW(twin.parameters(), 0.05), (x[kept], y[kept]), loss=other))
    assert_close(model, twin)
    assert_close(loss, other)
