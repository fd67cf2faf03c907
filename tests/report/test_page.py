import base64
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import toys

import treadle as td

DATA = toys.classes(40)
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=x onerror=alert(1)>"


def train(path, epochs=3, **arguments):
    trainer = toys.trainer(run=path, **arguments)
    toys.fit(trainer, DATA, DATA, epochs=epochs)
    return trainer


@pytest.fixture
def page(tmp_path):
    return lambda runs: td.report(runs, tmp_path / "pages" / "page.html").read_text("utf-8")


def labels(html):
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', html)
    trees = [ElementTree.fromstring(base64.b64decode(image)) for image in images]
    return {text.text for tree in trees for text in tree.iterfind(".//{*}text")}


def test_a_run_has_all_its_parts_in_one_file(tmp_path, page):
    trainer = train(tmp_path / "a", lr=0.05, metrics=["accuracy"], callbacks=[td.Activations()])
    score = trainer.evaluate(DATA, stage="test")["loss"]
    html = page(td.Run.open(tmp_path / "a"))
    assert {"step", "loss", "accuracy", "learning rate", "gradient norm"} <= labels(html)
    assert f"test_loss</span><b>{score:.4g}<" in html
    for part in ("3 of 3</b>", "Nothing in the record", "AdamW", "Where the time", "image/png"):
        assert part in html
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="([^"]*)', html))
    assert str(tmp_path) not in html


def test_a_comparison_tells_runs_and_their_settings_apart(tmp_path, page):
    train(tmp_path / "x" / "run", lr=0.100001), train(tmp_path / "y" / "run", lr=0.1, clip=2.0)
    html = page(tmp_path.glob("*/run"))
    differing, shared = html.split("Settings that differ")[1].split("Shared settings")
    for part in ("x/run", "y/run", "<td>0.100001</td>", "ClipNorm"):
        assert part in differing
    assert "AdamW" in shared
    assert "AdamW" not in differing


def test_a_run_in_progress_with_no_checkpoint_or_epoch(tmp_path, page):
    pages = []
    look = toys.callback(before_step=lambda trainer: pages.append(page(tmp_path / "a")))
    train(tmp_path / "a", epochs=1, callbacks=[look])
    assert "No update has been recorded yet" in pages[0]
    assert "in progress, or it was killed" in pages[0]
    assert "in progress" not in page(tmp_path / "a")


def test_a_crashed_run_shows_its_error(tmp_path, page):
    def fail(trainer):
        raise OSError("no <b>disk</b>")

    with pytest.raises(OSError, match="disk"):
        train(tmp_path / "a", callbacks=[toys.callback(after_step=fail)])
    html = page(tmp_path / "a")
    assert "Crashed after step 1" in html
    assert "OSError: no &lt;b&gt;disk" in html


def test_a_damaged_checkpoint_leaves_the_curves(tmp_path, page):
    train(tmp_path / "a")
    (td.Run.open(tmp_path / "a").checkpoint().path / "state.json").write_text("{}")
    html = page(tmp_path / "a")
    assert "Timing and activations are left out" in html
    assert "loss" in labels(html)


def test_the_first_format_can_be_reported(page):
    assert "status finished" in page(Path(__file__).parents[1] / "fixtures" / "run_format_1")


def test_names_stay_text_and_odd_values_are_drawn(tmp_path, page):
    name = r"$\oops{$ <b> 損失"
    metrics = {name: lambda *_: 1e308, "none\x07": lambda *_: float("nan")}
    train(tmp_path / "a", metrics=metrics)
    with matplotlib.rc_context({"text.usetex": True}):
        assert {name, r"none\x07"} <= labels(page(tmp_path / "a"))


def test_a_million_steps_make_a_small_page_that_keeps_a_spike(tmp_path, page):
    trainer = train(tmp_path / "a", epochs=1)
    ones = np.ones(10**6)
    loss = np.random.default_rng(0).uniform(1, 2, len(ones))
    loss[123_457] = 2e4
    columns = {"step": ones.cumsum() + 1, "loss": loss, "lr": ones, "grad_norm": ones}
    trainer.history.extend_steps(columns)
    trainer.checkpoint("long")
    html = page(tmp_path / "a")
    assert len(html) < 500_000
    assert "10000" in labels(html)


def test_only_a_report_is_ever_replaced(tmp_path):
    train(tmp_path / "a")
    notes = tmp_path / "notes.html"
    notes.write_text("<!doctype html>\nmine")
    for path in (notes, tmp_path / "a", tmp_path / "a" / "run.json"):
        with pytest.raises(td.RunError, match="is not a treadle report"):
            td.report(tmp_path / "a", path)
    assert notes.read_text().endswith("mine")
    for _ in range(2):
        td.report(str(tmp_path / "a"), tmp_path / "page.html")


def test_what_is_no_run_is_refused(tmp_path, page):
    with pytest.raises(td.RunError, match="is not a run folder"):
        page(tmp_path)
    with pytest.raises(td.SettingError, match="runs is empty"):
        page([])
    with pytest.raises(td.SettingError, match=r"must be the folder.*not History"):
        page(td.History())


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_in_a_browser_a_run_named_script_stays_text(tmp_path):
    train(tmp_path / "<script>", metrics={MARKUP: "accuracy"})
    path = td.report(tmp_path / "<script>", tmp_path / "page.html")
    flags = [
        "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
        "--disable-background-networking", "--disable-component-update",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]  # fmt: skip
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # Chromium will not start as root without.
        flags.append("--no-sandbox")
    command = [CHROMIUM, *flags, "--dump-dom", path.as_uri()]
    document = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    assert "<h1>&lt;script&gt;</h1>" in document
    assert "<figcaption>&lt;img src=x onerror=alert(1)&gt;</figcaption>" in document
    assert "<script" not in document
    assert "<h2>Epochs</h2>" in document
