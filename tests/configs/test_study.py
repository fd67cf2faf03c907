import re
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import treadle as td
from treadle.checkpoint.storage import lock
from treadle.cli import app

STUDY = Path(__file__).parents[2] / "examples" / "study"


@pytest.mark.slow
def test_the_study_that_was_killed_exports_the_model_of_an_unbroken_one(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(STUDY)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.1)
    runpy.run_path(str(STUDY / "study.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert f"status {-signal.SIGKILL}" in printed
    assert re.search(r"width=16,lr=0.01 +unfinished", printed)
    assert "4 runs compared" in Path("out/study/report.html").read_text("utf-8")

    unbroken = CliRunner().invoke(app, ["train", str(STUDY / "study.yaml")]).stdout
    scores = [re.findall(r"test_loss [\d.]+", text) for text in (printed, unbroken)]
    assert len(scores[0]) == 4
    assert scores[0] == scores[1]
    runs = [td.Run.open(path) for path in Path("runs/study").iterdir()]
    best = max(runs, key=lambda run: run.history.epochs.valid_accuracy.max())
    digits = sys.modules.pop("digits")
    model = digits.make_model(best.config["model"]["init_args"]["width"])
    trainer = td.Trainer.from_run(best, model, at="best", callbacks=[td.Standardize()])
    pixels, labels = digits.load_data()["test"]
    exported = torch.export.load("out/study/model.pt2").module()(torch.as_tensor(pixels))
    torch.testing.assert_close(exported, torch.as_tensor(trainer.predict(pixels)))
    assert (exported.argmax(1).numpy() == labels).mean() > 0.9
