import json
import os
import re
import signal
import sys
from pathlib import Path

import configured
import fsspec
import pytest
import torch
import torch.nn.functional as F
import yaml
from jobs import on_ranks  # noqa: F401
from typer.testing import CliRunner

import treadle as td
from treadle.cli import app

MODULE = """
import dataclasses, os, signal
import torch, treadle as td
from torch import nn

SEEN = []

@dataclasses.dataclass
class Shape:
    rows: int = 24

def net(widths: tuple[int, ...] = (8,), act: type[nn.Module] = nn.Tanh, drop=0.25, note=None):
    SEEN.append(note)
    return nn.Sequential(nn.Linear(4, widths[0]), act(), nn.Dropout(drop), nn.Linear(widths[0], 3))

def data(shape: Shape = Shape(), hf_token=None):
    x = torch.randn(shape.rows, 4)
    pair = x, x[:, :3].argmax(1)
    return {"train": pair, "valid": pair, "test": pair}

def pair():
    return torch.ones(4, 4), torch.ones(4)

class Stop(td.Callback):
    def after_step(self, trainer):
        if os.environ.get("STOP") == f"{trainer.run_folder.name} {trainer.state.step}":
            os.kill(os.getpid(), signal.SIGTERM)
"""
CONFIG = """\
# Größe: small
seed: 3
model:
  class_path: parts.net
  init_args:
    widths: [6]
data: parts.data
trainer:
  loss: torch.nn.functional.cross_entropy
  lr: 1e-2
  compile: false
  callbacks:
    - class_path: parts.Stop
fit:
  epochs: 2
  batch_size: 8
  progress: no
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("parts.py").write_text(MODULE)
    Path("a.yaml").write_text(CONFIG, encoding="utf-8")
    yield
    sys.modules.pop("parts", None)


def train(*overrides, file="a.yaml", status=0):
    result = CliRunner().invoke(app, ["train", file, *overrides], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def weights(run):
    model = sys.modules["parts"].net((6,))
    td.load_weights(model, run)
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def by_script(seed=3, lr=0.01, **arguments):
    parts = sys.modules["parts"]
    torch.manual_seed(seed)
    data = parts.data()
    torch.manual_seed(seed)
    model = parts.net((6,))
    arguments = {"loss": F.cross_entropy, "compile": False} | arguments
    method, fit = arguments.pop("method", "fit"), arguments.pop("fit", {})
    trainer = td.Trainer(model, lr=lr, seed=seed, **arguments)
    getattr(trainer, method)(data["train"], epochs=2, batch_size=8, progress=False, **fit)
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def test_a_file_trains_what_a_script_does_and_its_stored_copy_does_too():
    assert "test_loss" in train()
    assert torch.equal(weights("runs/a"), by_script())
    assert td.Run.open("runs/a").config["model"]["init_args"]["drop"] == 0.25
    train("--run", "again", file="runs/a/config.resolved.yaml")
    assert torch.equal(weights("again"), by_script())
    assert "skipped" not in train("--run=007", "--run.numbered=true")
    assert Path("007-1/config.resolved.yaml").exists()


def test_objects_of_every_kind():
    Path("more.yml").write_text("""
        trainer:
          loss: {function_path: torch.nn.functional.cross_entropy, init_args: {label_smoothing: .1}}
          optimizer: {class_path: torch.optim.SGD, init_args: {momentum: 0.9}}
          metrics: [accuracy]
        fit.schedule: {class_path: treadle.Cosine, init_args: {warmup: 2}}
        model:
          class_path: torch.nn.Sequential
          args:
            - {class_path: torch.nn.Linear, args: [4, 6]}
            - {class_path: torch.nn.Tanh}
            - {class_path: torch.nn.Dropout, init_args: {p: 0.5}}
            - {class_path: torch.nn.Linear, init_args: {in_features: 6, out_features: 3}}
    """)
    train("more.yml", "model.args.2.p=0.25", "--data.shape.rows", "24")
    wanted = by_script(
        loss=torch.nn.CrossEntropyLoss(label_smoothing=0.1),
        optimizer=td.Optimizer("sgd", momentum=0.9),
        fit={"schedule": td.Cosine(warmup=2)},
    )
    assert torch.equal(weights("runs/a"), wanted)

    recipe = "{class_path: treadle.Optimizer, init_args: {weight_decay: 0.5}}"
    overrides = ["--fit.method=fit_one_cycle", "--fit.pct_start=0.5", "--model.act=torch.nn.Tanh"]
    train("--run=b", f"--trainer.optimizer={recipe}", "--model.note='no'", *overrides)
    assert sys.modules["parts"].SEEN[-1] == "no"
    optimizer = td.Optimizer(weight_decay=0.5)
    wanted = by_script(optimizer=optimizer, method="fit_one_cycle", fit={"pct_start": 0.5})
    assert torch.equal(weights("b"), wanted)


@pytest.mark.slow
def test_a_sweep_resumes_part_way_and_can_grow(monkeypatch):
    Path("a.yaml").write_text(
        "sweep:\n  trainer.lr: [1e-2, 0.1]\n  seed: [3, 4]\n" + CONFIG, "utf-8"
    )
    monkeypatch.setenv("STOP", "seed=3,lr=0.1 4")
    train(status=128 + signal.SIGTERM)
    assert sorted(os.listdir("runs/a")) == ["seed=3,lr=0.01", "seed=3,lr=0.1"]  # noqa: PTH208
    monkeypatch.delenv("STOP")
    train("--sweep.trainer.lr=[0.2, 0.1, 0.01]")
    for seed, lr in [(3, 0.01), (3, 0.1), (4, 0.2)]:
        assert torch.equal(weights(f"runs/a/seed={seed},lr={lr}"), by_script(seed, lr))
    rows = json.loads(CliRunner().invoke(app, ["runs", "runs", "--json"]).stdout)
    assert len(rows) == 6
    assert {name for name in rows[0] if "config" in name} == {"config.seed", "config.trainer.lr"}


def test_only_the_lists_under_sweep_are_swept():
    sweep = "--sweep={model: {widths: [[4, 2], [5]]}, fit.epochs: [1, 2]}"
    printed = train(sweep, "--fit.epochs=7", "--print-config")
    configs = list(yaml.safe_load_all(printed))
    assert [each["model"]["init_args"]["widths"] for each in configs] == [[4, 2], [5]]
    assert [each["fit"]["epochs"] for each in configs] == [7, 7]
    assert not Path("runs").exists()


def test_a_run_that_diverges_does_not_stop_the_sweep():
    printed = train("--sweep.trainer.lr=[1e30, 0.01]", status=1)
    assert printed.endswith("met a NaN or an infinity: runs/a/lr=1e+30.\n")
    assert torch.equal(weights("runs/a/lr=0.01"), by_script())


def test_what_may_change_on_a_resume():
    train("--data.hf_token=hunter2")
    loggers = "--fit.callbacks=[{class_path: treadle.CSVLogger}]"
    more = ["--data.hf_token=hunter3", "--fit.epochs=3", "--trainer.metrics=[accuracy]", loggers]
    train(*more)
    assert "valid_accuracy" in td.Run.open("runs/a").history.rows[2]

    more += ["--fit.epochs=4", "--model.note=new", "--trainer.lr=0.5"]
    printed = train(*more, status=1)
    assert "config.model.init_args.note was None and is now 'new'" in printed
    assert "epochs: 3" in Path("runs/a/config.resolved.yaml").read_text()
    train(*more, printed[printed.index("--run.allow") : -2].replace('"', ""))
    assert "epochs: 4" in Path("runs/a/config.resolved.yaml").read_text()
    assert not any(b"hunter" in path.read_bytes() for path in Path("runs/a").glob("*.*"))
    assert "Pass --data.hf_token=" in train(file="runs/a/config.resolved.yaml", status=1)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("--trianer.lr=1", "Did you mean 'trainer'?"),
        ("--fit.epoch=1", "'fit.epoch' is unknown. Did you mean 'epochs'?"),
        ("--trainer.learning_rate=1", "Did you mean 'lr'?"),
        ("--trainer.epochs=1", "Did you mean 'fit.epochs'?"),
        ("--run.kep=1", "Did you mean 'keep'?"),
        ("--model.width=1", "Did you mean 'widths'?"),
        ("--data.shape.row=1", "Did you mean 'rows'?"),
        ("--model={class_path: parts.net, initargs: {}}", "Did you mean 'init_args'?"),
        ("--fit.schedule={clas_path: treadle.Cosine}", "Did you mean 'class_path'?"),
        (
            "--trainer.optimizer={class_path: treadle.Optimizer, init_args: {weight_decy: 1}}",
            "'weight_decay'",
        ),
        ("--model=parts.nett", "Did you mean 'net'?"),
        ("--model=absent.net", "no module 'absent'"),
        ("--model=torch.nn.Linear", "Did you mean|The keys are: in_features"),
        ("--trainer.loss={class_path: torch.nn.functional.mse_loss}", "write function_path"),
        ("--sweep.fit.epochs=[1, many]", "fit.epochs.*many"),
        ("--sweep.seed=[1, 1]", "seed=1 twice"),
        ("--sweep.seed=1", "a list of values"),
        ("--trainer.lr=[1, 2]", "sweep: {trainer.lr"),
        ("--trainer.lr=0,1", "trainer.lr.*0,1"),
        ("--trainer.lr", "has no value"),
        ("--fit={epochs: 1, epochs: 2}", "'epochs' is given twice"),
        ("--seed=!!python/name:os.getpid", "not valid YAML"),
        ("--data=parts.pair", "Return a dict"),
    ],
)
def test_a_mistake_is_named_before_any_training(override, words):
    assert re.search(words.replace("?", r"\?"), train(override, status=1))
    assert not Path("runs").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_gives_the_same_config(encoding):
    wanted = train("--print-config")
    Path("a.yaml").write_text(f"---\n{CONFIG}".replace("1e-2", "1E-02 "), encoding, newline="\r\n")
    assert train("--print-config") == wanted


def test_a_remote_run_has_the_resolved_config_but_no_storage_options(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    url = f"memory://{tmp_path.name}"
    arguments = [f"--run={url}", "--run.storage_options.key", "hunter2"]
    monkeypatch.setattr(sys, "argv", ["treadle", *arguments])
    train(*arguments)
    stored = fsspec.filesystem("memory").cat(url, recursive=True, on_error="omit")
    fsspec.filesystem("memory").rm(url, recursive=True)
    assert b"parts.net" in stored[f"/{tmp_path.name}/config.resolved.yaml"]
    assert not any(b"hunter2" in content for content in stored.values())


def test_quoted_numbers_give_the_same_config():
    quoted = ["--seed='3'", "--fit.epochs='2'", "--trainer.lr='1e-2'", "--model.drop='0.25'"]
    assert yaml.safe_load(train("--print-config", *quoted)) == yaml.safe_load(
        train("--print-config")
    )


def test_opening_a_run_imports_nothing_that_it_names():
    train()
    del sys.modules["parts"]
    for command in ("show", "runs"):
        assert CliRunner().invoke(app, [command, "runs/a"]).exit_code == 0
    assert td.Run.open("runs/a").config["data"]["class_path"] == "parts.data"
    assert "parts" not in sys.modules


def test_a_sweep_on_two_ranks_equals_one_process(on_ranks, tmp_path):  # noqa: F811
    train("--model.drop=0", "--run=alone")
    on_ranks(configured.sweep_twice, 2, "ddp", tmp_path)
    torch.testing.assert_close(weights("runs/a/lr=0.01"), weights("alone"))


def test_several_test_sets_are_refused_before_training():
    several = "def several():\n    return {'train': pair(), 'test': {'a': pair(), 'b': pair()}}\n"
    Path("parts.py").write_text(MODULE + several)
    assert "several test sets" in train("data=parts.several", status=1)
