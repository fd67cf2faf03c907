import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def score(name, printed):
    return float(re.search(rf"{name}: ([-\d.]+)", printed)[1])


def test_mnist(run):
    labels = np.arange(200, dtype=np.uint8) % 2
    images = np.zeros((200, 28, 28), np.uint8)
    images[labels == 0, :14] = images[labels == 1, 14:] = 255
    np.savez("digits.npz", x=images, y=labels)
    assert score("Test accuracy", run("mnist.py", "digits.npz", "--eager")) == 1


def test_shakespeare(run):
    Path("text.txt").write_text("to be, or not to be: that is the question. " * 40)
    printed = run("shakespeare.py", "text.txt", "--steps", "30")
    assert score("last tenth", printed) < 1  # The characters' frequencies alone give 3.5 bits.


def test_housing(run, quick_compiler):
    names = ["longitude", "total_rooms", "total_bedrooms", "population", "households"]
    values = np.random.default_rng(0).uniform(1, 3, (400, 6))
    table = pd.DataFrame(values, columns=[*names, "median_income"])
    table["ocean_proximity"] = ["INLAND", "NEAR BAY"] * 200
    table["median_house_value"] = 100_000 * table["median_income"]
    table.loc[::30, "total_bedrooms"] = np.nan
    table.to_csv("housing.csv", index=False)
    printed = run("housing.py", "housing.csv", "--epochs", "10")
    assert "whole step compiled" in printed
    assert score("Test R2", printed) > 0.8


@pytest.mark.filterwarnings("error::treadle.TreadleWarning", "ignore:fan_in_fan_out")
def test_lora_resumes_and_generates(run, monkeypatch):
    import adapted
    import transformers

    import treadle as td

    tokenizer = transformers.GPT2Tokenizer({c: at for at, c in enumerate("abcdef")}, [])
    tokenizer.save_pretrained("tiny")
    model = adapted.base(vocab_size=len(tokenizer), n_positions=128, initializer_range=0.2)
    model.save_pretrained("tiny")
    Path("text.txt").write_text("abcdef" * 500)
    arguments = "lora.py", "text.txt", "--model", "tiny", "--steps", "12", "--prompt", "fab"
    whole = run(*arguments, "--out", "whole")
    assert score("after", whole) < score("before", whole)
    assert len(whole.splitlines()[-1]) > len("fab")

    def kill(self, trainer):
        if trainer.state.step == 7:
            raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(td.KeepBest, "after_step", kill)
        with pytest.raises(SystemExit):
            run(*arguments, "--out", "killed")
    assert run(*arguments, "--out", "killed").splitlines()[-2:] == whole.splitlines()[-2:]
    files = (Path(name, "adapter/adapter_model.safetensors") for name in ("whole", "killed"))
    assert len({file.read_bytes() for file in files}) == 1
