"""Runs at a URL: resumes on other machines, failed and slow uploads, and rival writers."""

import os
import pickle
import random
import secrets
import signal
import stat
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import fsspec
import jobs
import numpy as np
import pandas as pd
import pytest
import remote_jobs
import runs_by_trainer as runs
import s3_server
import torch
import toys
from torch import nn
from typer.testing import CliRunner

import treadle as td
from treadle.checkpoint import files
from treadle.checkpoint.storage import bucket, lock
from treadle.checkpoint.storage.bucket import Bucket
from treadle.cli import app

on_ranks = jobs.on_ranks
MEMORY = fsspec.filesystem("memory")


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """A function that moves to the machine of this name, which has a cache of its own."""
    monkeypatch.setattr(bucket, "RETRY_SECONDS", 0.05)
    monkeypatch.setattr(bucket, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.1)

    def move(name):
        monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / name))

    move("first")
    return move


@pytest.fixture
def url():
    return f"memory://{secrets.token_hex(4)}/run"


@pytest.fixture(scope="module")
def s3():
    with s3_server.serving() as served:
        yield served


def train(url, epochs=3, callbacks=(), net=None, loss=nn.functional.cross_entropy, **run):
    trainer = runs.trainer(url, net, {"save_every": 2} | run, callbacks=list(callbacks), loss=loss)
    toys.fit(trainer, toys.classes(), toys.classes(9), epochs=epochs, batch_size=8)
    return trainer


def intercept(monkeypatch, action):
    """Call `action(name)` before each upload."""
    upload = Bucket.upload
    monkeypatch.setattr(
        Bucket, "upload", lambda self, path, name: (action(name), upload(self, path, name))
    )


def cut_off(name):
    raise td.RunError("The link is down.")


BACKEND = """
import random
from random import uniform

from fsspec.implementations.memory import MemoryFileSystem

class Jittery(MemoryFileSystem):
    protocol, pauses = "jittery", []

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("jittery:/"))

    def put_file(self, *arguments, **options):
        self.pauses.append(random.random() + uniform(0, 1))
        return super().put_file(*arguments, **options)
"""


def test_a_backend_that_draws_its_jitter_leaves_trainings_numbers_alone(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "jitteryfs.py").write_text(BACKEND)
    monkeypatch.syspath_prepend(folder)
    fsspec.register_implementation("jittery", backend := __import__("jitteryfs").Jittery, True)

    def draws(run):
        found = []
        # A listener to `after_checkpoint` waits for the upload, which then surely comes between.
        train(run, 2, [toys.callback(after_checkpoint=lambda _: found.append(random.random()))])
        return found

    assert draws(f"jittery://{secrets.token_hex(4)}/run") == draws(tmp_path / "local")
    assert len(set(backend.pauses)) == len(backend.pauses) > 0


def test_other_machines_resume_bit_for_bit_and_a_stale_cache_is_not_used(url, machine, tmp_path):
    def resume(run, epochs):
        torch.manual_seed(0)
        net = toys.mlp(3, nn.Linear(8, 2048).requires_grad_(False), nn.Linear(2048, 8))
        return train(run, epochs, [td.EMA(0.5), td.CSVLogger(interval=1)], net)

    for epochs, name in enumerate(("first", "second", "first", "first"), 1):
        machine(name)
        remote, local = resume(url, epochs), resume(tmp_path / "local", epochs)
    assert runs.outcome(remote) == runs.outcome(resume(tmp_path / "unbroken", 4))

    def names(paths, root):
        return {name for p in paths if "/." not in (name := str(p).removeprefix(root))}

    stored = names(MEMORY.find(url), url.removeprefix("memory:/"))
    assert stored == names(runs.contents(tmp_path / "local"), str(tmp_path / "local"))
    logs = [pd.read_csv(f"{run}/logs.csv") for run in (url, tmp_path / "local")]
    pd.testing.assert_frame_equal(*(log.query("name == 'step/loss'") for log in logs))

    assert not list(remote.run_folder.rglob("*.safetensors"))
    assert os.name != "posix" or stat.S_IMODE(remote.run_folder.stat().st_mode) == 0o700
    x = toys.classes()[0]
    assert np.array_equal(remote.predict(x, at="best"), local.predict(x, at="best"))
    with pytest.raises(td.RunError, match=f"{url} already holds a run"):
        toys.trainer(run=url)


def test_a_run_that_was_deleted_from_the_store_starts_anew(url):
    train(url)
    MEMORY.rm(url, recursive=True)
    assert not train(url, 1).resumed
    assert td.Run.open(url).history.step_count == 3


def test_the_store_has_a_whole_checkpoint_after_every_request(url, monkeypatch):
    def look(*_):
        if MEMORY.glob(f"{url}/checkpoints/*/checkpoint.json"):
            stored = td.Run.open(url)
            for checkpoint in stored.checkpoints:
                checkpoint.verify()
                assert stored.history_at(checkpoint).step_count == checkpoint.info["step"]
            newest.append(checkpoint.info["step"])
        else:
            assert not newest

    newest, delete = [], Bucket.delete
    intercept(monkeypatch, look)
    monkeypatch.setattr(Bucket, "delete", lambda *given: (delete(*given), look()))
    train(url, 2, [toys.callback(after_checkpoint=lambda trainer: None)], best=0)
    assert newest == sorted(newest)
    assert set(newest) == {2, 4, 6}


def test_a_slow_link_neither_stalls_training_nor_fills_the_cache(url, monkeypatch):
    def after_step(trainer):
        held.append(len(list(trainer.run_folder.glob("checkpoints/0*"))))
        if trainer.state.step == 30:
            link.set()

    link, held, sent = threading.Event(), [], []
    intercept(monkeypatch, lambda name: (link.wait(60), sent.append(name)))
    train(url, 10, [toys.callback(after_step=after_step)], save_every=1, best=0)
    assert max(held) <= 3
    assert len([name for name in sent if name.endswith("checkpoint.json")]) <= 7
    assert runs.steps_saved(url)[-1] == 30


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_failed_upload_is_raised_and_loses_nothing(url, machine, monkeypatch, overtaken):
    train(url, 1)
    with monkeypatch.context() as patch:
        intercept(patch, cut_off)
        with pytest.raises(td.RunError, match=r"link is down.*local copy") as caught:
            train(url, 2, save_every=100, best=0)
    cache = td.Run(url).path
    assert str(cache) in str(caught.value)
    assert (runs.steps_saved(url)[-1], runs.steps_saved(cache)[-1]) == (3, 6)
    if not overtaken:
        train(url, 2, [toys.callback(after_step=lambda trainer: runs.crash())])
        assert runs.steps_saved(url)[-1] == 6
    machine("second")
    train(url, 3)
    machine("first")
    if overtaken:
        with pytest.warns(td.TreadleWarning, match="never uploaded"):
            runs.trainer(url)
        assert runs.steps_saved(next(cache.parent.glob("*.unsent-*")))[-1] == 6
    assert runs.outcome(train(url, 4)) == runs.outcome(train(None, 4))


def test_a_second_writer_is_refused_while_the_first_lives(url, machine, monkeypatch):
    def intrude():
        for name in ("first", "second"):
            machine(name)
            with torch.random.fork_rng(), pytest.raises(td.RunError, match=f"{url} is in use"):
                train(url)

    monkeypatch.setattr(lock, "SILENCE_SECONDS", 60)
    assert runs.outcome(train(url, 3, [runs.at_step(3, intrude)])) == runs.outcome(train(None))


def test_a_writer_that_was_taken_over_uploads_no_more(url, machine, monkeypatch):
    def take_over(trainer):
        if not stored:
            machine("second")
            monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
            train(url)
            stored.update(MEMORY.cat(MEMORY.find(url)))

    stored = {}
    monkeypatch.setattr(lock, "BEAT_SECONDS", 600)
    with pytest.raises(td.RunError, match="taken over"):
        train(url, 3, [toys.callback(after_checkpoint=take_over)])
    assert MEMORY.cat(MEMORY.find(url)) == stored


def test_a_damaged_checkpoint_in_the_store_gives_way_to_the_one_before(url, machine):
    train(url, 2)
    MEMORY.pipe_file(MEMORY.glob(f"{url}/checkpoints/*/model.safetensors")[-1], b"torn")
    machine("second")
    with pytest.warns(td.TreadleWarning, match="Skipped the checkpoint"):
        assert runs.outcome(train(url, 3)) == runs.outcome(train(None, 3))


def test_names_in_the_store_cannot_lead_out_of_the_cache(url, machine, tmp_path):
    train(url, 1)
    root, outside = url.removeprefix("memory:/"), tmp_path / "outside"
    for name in ("../../outside", f"/{outside}", "..\\outside", "notes", "x" * 300):
        MEMORY.pipe_file(f"{root}/{name}", b"text")
    manifest = MEMORY.glob(f"{url}/checkpoints/*/checkpoint.json")[-1]
    MEMORY.get_file(manifest, local := tmp_path / "manifest")
    document = files.read_document(local, "checkpoint")
    listed = document["files"] | {"../../../../outside": {"bytes": 4, "crc32": 0}}
    files.write_document(local, "checkpoint", {"info": document["info"], "files": listed})
    MEMORY.put_file(local, manifest)
    MEMORY.pipe_file(manifest.replace("checkpoint.json", "../../../../outside"), b"text")
    machine("second")
    with pytest.warns(td.TreadleWarning, match="outside itself"):
        trainer = train(url, 2)
    assert not list(tmp_path.rglob("*outside"))
    assert (trainer.run_folder / "notes").read_bytes() == b"text"


def test_numbered_runs_ensembles_and_the_command_line(url, machine, tmp_path):
    numbered = td.Run(url, numbered=True)
    for _ in range(2):
        trainer = toys.trainer(run=numbered)
        toys.fit(trainer, toys.classes(), callbacks=[toys.callback(after_epoch=log_image)])
    assert pickle.loads(pickle.dumps(numbered)).location == f"{url}-2"
    ensemble = td.Ensemble([toys.mlp(), toys.mlp()], nn.CrossEntropyLoss(), compile=False, run=url)
    ensemble.fit(toys.classes(), progress=False)
    machine("second")
    listing = CliRunner().invoke(app, ["runs", url.removesuffix("/run")]).output
    names = {line.split()[0] for line in listing.splitlines()[1:]}
    assert names == {"run-1", "run-2", "run/member-0", "run/member-1"}
    assert "finished" in CliRunner().invoke(app, ["show", f"{url}/member-1"]).output
    assert "'member-0'" in CliRunner().invoke(app, ["show", url]).output
    page = tmp_path / "report.html"
    assert not CliRunner().invoke(app, ["report", f"{url}-1", "-o", str(page)]).exit_code
    assert "a-sample" in page.read_text()
    assert not (tmp_path / "second").exists()


def log_image(trainer):
    trainer.log("a-sample", torch.rand(3, 8, 8))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_ranks_with_and_without_a_shared_disk(on_ranks, tmp_path, kind):
    wanted = on_ranks(remote_jobs.on_hosts, 2, kind)[0]
    td.load_weights(model := jobs.network(), f"local://{tmp_path}/ranks/store/run")
    jobs.assert_close({key: value.numpy() for key, value in model.state_dict().items()}, wanted, 0)


def test_s3_with_dropped_connections(s3, machine, monkeypatch):
    def drops(chunk):
        seen.append(chunk)
        return len(seen) % 7 == 0

    url, proxy, seen = f"{s3[0]}/dropped", s3[1], []
    monkeypatch.setattr(bucket, "RETRY_SECONDS", 30)
    monkeypatch.setattr(proxy, "drops", drops)
    waits = [toys.callback(after_checkpoint=lambda trainer: None)]
    train(url, 1, waits, loss=runs.noisy_loss)  # Retries must leave Python's RNG state alone.
    machine("second")
    resumed = train(url, 2, loss=runs.noisy_loss)
    assert runs.outcome(resumed) == runs.outcome(train(None, 2, loss=runs.noisy_loss))
    assert len(seen) > 70


def test_s3_out_of_reach_is_an_error_without_credentials(s3, monkeypatch, caplog, tmp_path):
    def cut():
        monkeypatch.setattr(proxy, "drops", lambda chunk: True)

    (url, proxy), secret = s3, "hunter2/hunter2"
    private = url.replace("://", f"://dummy-key:{secret}@") + "/private"
    monkeypatch.setattr(sys, "argv", ["train.py", private])
    trainer = train(private, 1, storage_options={"token": "session-hunter2"})
    trainer.evaluate(toys.classes(), stage="test", at=private)
    shown = repr(td.Run(private)) + repr(td.Run.open(private))
    with pytest.raises(td.RunError, match=f"Could not list {url}/private.*local copy") as caught:
        train(private, 2, [runs.at_step(4, cut)], save_every=100, best=0)
    shown += "".join(traceback.format_exception(caught.value)) + caplog.text
    assert "Retrying" in shown
    assert "hunter2" not in shown + repr(runs.contents(tmp_path))


SCRIPT = """
import os, signal, sys, torch, runs_by_trainer as runs, toys
from treadle.checkpoint.storage.bucket import Bucket

def upload(self, path, name, upload=Bucket.upload):
    if name.endswith("-step-8/state.json"):
        os.kill(os.getpid(), signal.SIGKILL)
    upload(self, path, name)

def train(*callbacks):
    trainer = runs.trainer(sys.argv[1], run={"save_every": 2}, callbacks=list(callbacks))
    toys.fit(trainer, toys.classes(), toys.classes(9), epochs=4, batch_size=8)

torch.set_num_threads(1)
try:
    train(runs.at_step(5, lambda: runs.send(signal.SIGTERM)))
except SystemExit as stop:
    print(stop.code, runs.steps_saved(sys.argv[1])[-1], flush=True)
Bucket.upload = upload
train(toys.callback(after_checkpoint=lambda trainer: None))
"""


@pytest.mark.skipif(os.name != "posix", reason="It sends signals.")
def test_s3_after_sigterm_and_a_kill_in_mid_upload(s3, machine):
    url, tests = f"{s3[0]}/killed", Path(toys.__file__).parent
    done = subprocess.run([sys.executable, "-c", SCRIPT, url], cwd=tests, capture_output=True)
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, b"143 5\n"), done.stderr.decode()
    assert runs.steps_saved(url)[-1] == 6
    machine("second")
    assert runs.outcome(train(url, 4)) == runs.outcome(train(None, 4))
    folders = {name.split("/")[1] for name in Bucket(url).files("checkpoints")}
    assert folders == {checkpoint.path.name for checkpoint in td.Run.open(url).checkpoints}
