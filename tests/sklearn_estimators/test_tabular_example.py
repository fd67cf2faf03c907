import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "tabular.py")
SIZE = np.random.default_rng(0).uniform(1000, 9000, 80)
TABLE = pd.DataFrame({"size": SIZE, "kind": ["a", "b"] * 40, "gaps": [1.0, np.nan] * 40})


def score(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *map(str, arguments)])
    runpy.run_path(EXAMPLE, run_name="__main__")
    return float(capsys.readouterr().out.split()[-1])


def test_housing(tmp_path, monkeypatch, capsys):
    TABLE.assign(median_house_value=50 * SIZE).to_csv(tmp_path / "table", index=False)
    assert score(monkeypatch, capsys, "housing", tmp_path / "table") > 0.95


def test_adult(tmp_path, monkeypatch, capsys):
    for name, end in (("train", ""), ("test", ".")):
        table = TABLE.iloc[:, [0] + [1] * 13].assign(y=np.where(SIZE > 5000, f">{end}", f"<{end}"))
        table.to_csv(tmp_path / name, index=False, header=False)
    assert score(monkeypatch, capsys, "adult", tmp_path / "train", tmp_path / "test") > 0.9
