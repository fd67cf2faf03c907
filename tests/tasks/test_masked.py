import copy

import pytest
import torch
from torch import nn

import treadle as td


@pytest.mark.parametrize("shape", [(6, 22), (6, 22, 3)])
def test_whole_patches_are_hidden_and_only_they_count(shape):
    series, guess, seen = torch.randn(shape), torch.randn(shape), []
    output = td.MaskedReconstruction(4, 0.4)(lambda x: seen.append(x) or guess, (series, None))
    hidden = seen[0] != series
    by_patch = hidden[:, 2:].unflatten(1, (5, 4))
    assert not hidden[:, :2].any()
    assert torch.equal(by_patch.any(2), by_patch.all(2))
    assert (hidden.sum(1) == 8).all()
    assert len(hidden.movedim(1, -1).reshape(-1, 22).unique(dim=0)) > 2
    assert output.weight == hidden.sum()
    torch.testing.assert_close(output.loss, (guess - series)[hidden].square().mean())
    visible_mean = series.where(~hidden, torch.nan).nanmean(1, keepdim=True)
    torch.testing.assert_close(seen[0], series.where(~hidden, visible_mean))


def test_it_compiles_whole_and_equals_eager(quick_compiler):
    windows = td.Windows(torch.randn(47, dtype=torch.float64), 16)
    model, weights = td.RevIN(nn.Linear(16, 16)).double(), []
    for compile in (False, True):
        task = td.MaskedReconstruction(4)
        trainer = td.Trainer(copy.deepcopy(model), task=task, compile=compile, seed=0)
        trainer.fit(windows, batch_size=8, progress=False)
        weights.append(trainer.model.state_dict())
    assert trainer.explain().startswith("whole step compiled")
    torch.testing.assert_close(*weights)
    assert trainer.evaluate(windows, batch_size=5) == pytest.approx(trainer.evaluate(windows))
    assert trainer.predict(windows).shape == (32, 16)


def test_bad_settings_and_shapes_are_named():
    with pytest.raises(td.SettingError, match="ratio=40 must be a fraction"):
        td.MaskedReconstruction(4, 40)
    with pytest.raises(td.DataError, match="fewer than two patches"):
        td.MaskedReconstruction(4)(nn.Identity(), torch.ones(2, 7, 30))
    with pytest.raises(td.ModelError, match=r"shape \(2, 8\), but returned \(2, 3\)"):
        td.MaskedReconstruction(4)(nn.Linear(8, 3), torch.ones(2, 8))


def test_each_sample_has_its_own_loss():
    model = nn.Linear(8, 8, bias=False)
    nn.init.zeros_(model.weight)
    series = torch.arange(5.0)[:, None].repeat(1, 8)
    trainer = td.Trainer(model, task=td.MaskedReconstruction(2))
    assert trainer.evaluate(series, per_sample=True)["losses"].tolist() == [0, 1, 4, 9, 16]
