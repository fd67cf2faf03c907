import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("command", "figure", "limit"),
    [("flow.py --epochs 3", "Gap", 0.1), ("gan.py --steps 40", "Largest difference", 1e-5)],
)
def test_example(command, figure, limit, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(EXAMPLES / sys.argv[0]), run_name="__main__")
    assert abs(float(re.search(rf"{figure}: (\S+)", capsys.readouterr().out)[1])) < limit
