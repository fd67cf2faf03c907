import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_revin_normalises_each_window_and_undoes_it():
    x = 50 + 3 * torch.randn(4, 20, 3, dtype=torch.float64)
    deviation = (x.var(1, keepdim=True, correction=0) + 1e-5).sqrt()
    expected = F.instance_norm(x.mT).mT.tanh() * deviation + x.mean(1, keepdim=True)
    torch.testing.assert_close(td.RevIN(nn.Tanh())(x), expected)
    last = td.RevIN(lambda series: series[:, :5, 2:].tanh(), channels=[2])
    torch.testing.assert_close(last(x), expected[:, :5, 2:])
    with pytest.raises(
        td.ModelError, match=r"\(batch, time, 3\), but the model returned \(4, 20, 1\)"
    ):
        td.RevIN(lambda series: series[:, :, 2:])(x)


def test_patches_end_with_the_latest_value():
    x = torch.randn(2, 11, 3)
    expected = torch.stack([x[:, start : start + 4].mT for start in (1, 4, 7)], 2)
    assert torch.equal(td.Patches(4, 3)(x), expected)
    with pytest.raises(td.ModelError, match="11 values holds no patch of 12"):
        td.Patches(12)(x)


def test_the_etth1_example(tmp_path, monkeypatch, capsys):
    hours = pd.date_range("2020-01-01", periods=1_100, freq="h", name="date")
    waves = np.sin(np.arange(1_100)[:, None] * 2 * np.pi / 16)
    pd.DataFrame(waves, hours).to_csv(tmp_path / "waves.csv")
    options = ["--epochs", "6", "--ends", "770", "870", "1100", "--eager"]
    monkeypatch.setattr(sys, "argv", ["etth1.py", str(tmp_path / "waves.csv"), *options])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / "etth1.py"), run_name="__main__")
    printed = capsys.readouterr().out
    errors = [float(found) for found in re.findall(r"test_mse (\d\.\d+)", printed)]
    assert len(errors) == 3
    assert max(errors) < 0.5  # Forecasting the mean gives 1.
