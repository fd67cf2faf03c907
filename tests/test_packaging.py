"""What a user gets from an install, and what they are told of an extra that they lack."""

import importlib
import shlex
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import torch

import treadle as td
from treadle.demo import demo
from treadle.extras import EXTRAS

ROOT = Path(__file__).parents[1]
DECLARED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
USES = [
    ("sklearn", lambda: demo(Path("out"))),
    ("sklearn", lambda: importlib.import_module("treadle.sklearn")),
    ("onnx", lambda: td.export(torch.nn.ReLU(), torch.ones(2), "model.onnx")),
    ("tensorboard", td.TensorBoardLogger),
    ("wandb", td.WandbLogger),
    ("mlflow", td.MLflowLogger),
    ("optuna", lambda: td.OptunaPruning(None)),
]


def test_the_wheel_holds_the_whole_package_and_nothing_else(tmp_path, monkeypatch):
    backend = pytest.importorskip("hatchling.build")
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / backend.build_wheel(str(tmp_path))) as wheel:
        about = f"treadle-{td.__version__}.dist-info"
        assert b"treadle = treadle.cli:app" in wheel.read(f"{about}/entry_points.txt")
        held = {name for name in wheel.namelist() if not name.startswith(about)}
    files = (path for path in (ROOT / "src" / "treadle").rglob("*.*") if ".pyc" not in path.name)
    assert held == {path.relative_to(ROOT / "src").as_posix() for path in files}
    assert {"treadle/py.typed", "treadle/report/page.html"} <= held


def test_every_extra_for_users_is_tried():
    # Whoever has a torchmetrics object has that package.
    unneeded = {"dev", "docs", "bench", "torchmetrics"}
    assert {extra for extra, _ in USES} == EXTRAS.keys() == DECLARED.keys() - unneeded


@pytest.mark.parametrize(("extra", "use"), USES)
def test_a_missing_extra_gets_the_command_for_its_requirements(extra, use, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "treadle.sklearn", raising=False)
    monkeypatch.setitem(sys.modules, list(EXTRAS[extra])[-1], None)
    with pytest.raises((td.SettingError, ImportError), match=f"the {extra} extra") as caught:
        use()
    command = shlex.split(str(caught.value).partition("Install it: ")[2])
    assert command == ["pip", "install", *DECLARED[extra]]
