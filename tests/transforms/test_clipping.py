from functools import partial

import pytest
import torch
from by_hand import assert_close, assert_tier, fit, problem, trainer_for, updates
from torch import nn

import treadle as td


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("clip", "by_hand"),
    [
        (0.7, partial(nn.utils.clip_grad_norm_, max_norm=0.7)),
        (td.ClipValue(0.1), partial(nn.utils.clip_grad_value_, clip_value=0.1)),
    ],
)
def test_clipping_matches_torch_and_the_norm_is_recorded(clip, by_hand, compiled, quick_compiler):
    def measure_and_clip(_):
        norms.append(torch.cat([p.grad.flatten() for p in twin.parameters()]).norm().item())
        by_hand(twin.parameters())

    model, twin, data = problem()
    trainer = trainer_for(model, optimizer="sgd", clip=clip, compile=compiled)
    history = fit(trainer, data, epochs=2)
    assert_tier(trainer, compiled)
    norms = []
    list(updates(twin, torch.optim.SGD(twin.parameters(), 0.05), data, 2, measure_and_clip))
    assert_close(model, twin)
    assert history.step_columns()["grad_norm"] == pytest.approx(norms)
    assert max(norms) > 0.7


def test_clipping_sees_what_an_earlier_transform_made():
    class Amplify(td.Transform):
        def on_gradients(self, gradients, norm):
            return {name: 1000 * gradient for name, gradient in gradients.items()}

    model, twin, data = problem()
    fit(trainer_for(model, optimizer="sgd", lr=1, clip=1, callbacks=[Amplify()]), data, steps=1)
    after, before = (nn.utils.parameters_to_vector(m.parameters()) for m in (model, twin))
    assert (after - before).norm().item() == pytest.approx(1)


@pytest.mark.parametrize("limit", [0, -1, float("nan"), True, "1"])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(td.SettingError, match="clip must be"):
        trainer_for(problem()[0], clip=limit)
