import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import toys
from typer.testing import CliRunner

import treadle as td
from treadle.cli import app

DATA = toys.classes(40)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def treadle(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False, color=True)


def train(path, valid=DATA, **arguments):
    return toys.fit(toys.trainer(run=path, **arguments), DATA, valid, epochs=3)


def test_the_demo_can_be_run_twice():
    for run in (Path("out/digits-1"), Path("out/digits-2")):
        printed = treadle("demo").stdout
        assert float(re.search(r"Held-out accuracy: ([\d.]+)", printed)[1]) > 0.95
        assert printed.endswith(f"The report is in {run / 'report.html'}\n")
        assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")
        assert td.findings(run) == []


def test_the_demo_names_a_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    result = treadle("demo")
    assert result.exit_code == 1
    assert 'pip install "scikit-learn>=1.6.1"' in result.stderr


def test_runs_are_sorted_with_missing_values_last():
    train("runs/a", valid=None)
    train("runs/b", lr=1e-4, metrics={"odd": lambda *_: float("nan")})
    history = train("runs/more/c", lr=0.05)
    table = treadle("runs", "runs", "--sort", "valid_loss").stdout.splitlines()
    assert [line.split()[0] for line in table] == ["name", "more/c", "b", "a"]

    printed = treadle("runs", "runs", "--sort", "valid_loss", "--reverse", "--json").stdout
    rows = json.loads(printed, parse_constant=pytest.fail)
    assert [row["name"] for row in rows] == ["b", "more/c", "a"]
    assert rows[0]["valid_odd"] is None
    assert rows[1]["valid_loss"] == history.epochs.valid_loss.min()
    assert "Sort by: name, status" in treadle("runs", "runs", "--sort", "colour").stderr


def test_the_config_keys_that_differ_are_columns():
    for name, width in {"a": 100, "b": "auto", "c": 9.000001}.items():
        train(td.Run(f"runs/{name}", config={"net": {"width": width}, "data": "<digits>"}))
    table = treadle("runs", "runs", "--sort", "config.net.width").stdout
    assert [line.split()[2] for line in table.splitlines()] == [
        "config.net.width", "9.000001", "100", "auto"
    ]  # fmt: skip
    assert "config.data" not in table
    assert json.loads(treadle("runs", "runs", "--json").stdout)[0]["config.net.width"] == 100
    assert re.search(
        r"config.data +<digits>.*launch / command", treadle("show", "runs/a").stdout, re.S
    )
    page = td.report(["runs/a", "runs/b"]).read_text("utf-8")
    assert "<th>net.width</th>" in page
    assert "<dt>config.data</dt><dd>&lt;digits&gt;</dd>" in page


def test_a_damaged_run_does_not_hide_the_others():
    train("runs/a"), train("runs/b")
    Path("runs/a/run.json").write_text("{")
    result = treadle("runs", "runs", "--json")
    assert [row["status"] for row in json.loads(result.stdout)] == ["unreadable", "finished"]
    assert "run.json is damaged" in result.stderr


def test_show_and_report():
    train("a", lr=0.05), train("b")
    printed = treadle("show", "a").stdout
    for pattern in (r"status +finished", r"Nothing in", r"optimizer +AdamW", r"\d+-step-3"):
        assert re.search(pattern, printed)
    assert treadle("report", "a", "b").stdout == "The report is in report.html\n"
    assert "2 runs compared" in Path("report.html").read_text("utf-8")


def test_names_cannot_steer_the_terminal():
    name = "a\x1b[2J\nb\x9b"
    train(name, metrics={name: "accuracy"})
    for arguments in (["runs", "."], ["show", name], ["show", name + "x"]):
        printed = treadle(*arguments).output
        assert r"a\x1b[2J\nb\x9b" in printed
        assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize("command", ["runs", "show", "report"])
@pytest.mark.parametrize("folder", [".", "absent", "file"])
def test_what_is_no_run_gets_one_line(command, folder):
    Path("file").touch()
    result = treadle(command, folder)
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.fullmatch(r"treadle: .*(not a run folder|holds no run|holds runs).*\n", result.stderr)


def test_the_package_runs_as_a_module(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["treadle", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("treadle", run_name="__main__")
    assert "Usage: treadle" in capsys.readouterr().out
