import dataclasses
import enum
import json
import shlex
import subprocess
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import configured
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from hypothesis import given
from hypothesis import strategies as st
from jobs import on_ranks  # noqa: F401

import treadle as td
from treadle.process_group import Group

DATA = toys.classes()
TOKEN = "hf_" + "aB3" * 11


@dataclasses.dataclass
class Augmentation:
    flip: bool = True
    crop: tuple = (24, 24)


class Mode(enum.IntEnum):
    FAST = 1


class Settings(td.Logger):
    def write(self, entries):
        self.seen = getattr(self, "seen", []) + [v for _, name, v in entries if name == "settings"]


def train(path, config=None, epochs=1, allow=(), **arguments):
    trainer = toys.trainer(run=td.Run(path, resume=True, config=config, allow=allow), **arguments)
    toys.fit(trainer, DATA, DATA, epochs=epochs)
    return trainer


@pytest.mark.parametrize("form", [dict, Namespace, SimpleNamespace, Augmentation])
def test_every_form_is_recorded_and_logged_alike(form, tmp_path):
    logger = Settings()
    train(tmp_path, form(flip=False, crop=(8, 8)), callbacks=[logger])
    wanted = {"flip": False, "crop": [8, 8]}
    assert td.Run.open(tmp_path).config == logger.seen[0]["config"] == wanted


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        ({"b", "c", "a"}, ["a", "b", "c"]),
        (Path("data") / "x", "data/x"),
        (Mode.FAST, "Mode.FAST"),
        (np.float32(0.5), 0.5),
        (torch.tensor([1, 2]), [1, 2]),
        (float("nan"), "nan"),
        (torch.bfloat16, "torch.bfloat16"),
        (torch.device("cuda", 3), "cuda"),
        ({1: F.max_pool2d}, {"1": "max_pool2d"}),
        (partial(F.elu, alpha=2), {"function": "elu", "args": [], "keywords": {"alpha": 2}}),
    ],
)
def test_other_values_become_plain_data(value, wanted):
    assert td.Run("unused", config={"x": value}).config == {"x": wanted}


@pytest.mark.parametrize("value", [object(), lambda: 0, torch.nn.ReLU(), torch.ones(99, 99)])
def test_what_cannot_be_compared_is_refused_by_name(value):
    with pytest.raises(td.SettingError, match=r"config\.a\.b is .* could not compare"):
        td.Run("unused", config={"a": {"b": value}})


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text("ab$.", max_size=3), inner),
        max_leaves=8,
    )
)
def test_a_config_survives_json(value):
    config = td.Run("unused", config={"x": value}).config
    assert td.Run("unused", config=json.loads(json.dumps(config, allow_nan=False))).config == config


def test_a_change_is_refused_by_name_until_it_is_allowed(tmp_path):
    train(tmp_path, {"augment": Augmentation(), "note": "a", "gap": float("nan")})
    changed = {"augment": Augmentation(flip=False), "gap": float("nan")}
    with pytest.raises(td.RunError) as caught:
        train(tmp_path, changed, epochs=2)
    assert "config.augment.flip was True and is now False" in str(caught.value)
    assert "config.note was 'a' and is now absent" in str(caught.value)
    assert "allow=['config.augment.flip', 'config.note']" in str(caught.value)
    for config, allow in ((changed, ["config.aug", "config.note"]), (None, ())):
        with pytest.raises(td.RunError, match=r"config\.augment"):
            train(tmp_path, config, epochs=2, allow=allow)
    assert td.Run.open(tmp_path).config["note"] == "a"

    train(tmp_path, changed, epochs=2, allow=["config.augment", "config.note"])
    assert train(tmp_path, changed, epochs=3).state.epoch == 3


def test_a_config_a_metric_and_a_logger_can_be_added_but_a_metric_not_dropped(tmp_path):
    train(tmp_path, metrics=["accuracy"])
    more = {"metrics": ["f1", "accuracy"], "callbacks": [Settings()]}
    resumed, whole = (
        train(tmp_path, {"a": 1}, 2, **more),
        train(tmp_path / "whole", epochs=2, **more),
    )
    assert torch.equal(toys.weights(resumed.model), toys.weights(whole.model))
    assert resumed.history.rows[-1]["valid_f1"] == whole.history.rows[-1]["valid_f1"]
    with pytest.raises(td.RunError, match=r"allow=\['metrics'\]"):
        train(tmp_path, {"a": 1}, 3, metrics=["f1"])


def test_no_secret_is_recorded_and_a_new_one_resumes(tmp_path, monkeypatch):
    def config(secret):
        return {
            "hf_token": secret,
            "db": {"Password": secret, "url": f"postgres://me:{secret}@example.org/db"},
            "wandbApiKey": secret,
            "AWS_SECRET_ACCESS_KEY": secret,
            "urls": [f"https://example.org/a?X-Amz-Signature={secret}", f"s3://id:a/{secret}@b/c"],
            "headers": [f"Authorization: Basic {secret}", f"Bearer {secret}"],
            "innocent": TOKEN,
            "unparsed": ["--api-key", secret],
        }

    arguments = ["--token", "hunter2a", "--api-key=hunter2b c", "db.password=hunter2c", "-p"]
    arguments += ["hunter2", '--extra={"secret": "hunter2d"}', "--lr", "0.1"]
    monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
    train(tmp_path, config("hunter2"), callbacks=[td.CSVLogger()])

    def crash(_):
        raise OSError("cannot reach https://me:hunter2@example.org")

    sys.argv[sys.argv.index("hunter2")] = "hunter3"
    with pytest.raises(OSError, match="cannot reach"):
        train(tmp_path, config("hunter3"), 2, callbacks=[toys.callback(after_step=crash)])
    td.report(tmp_path, tmp_path / "report.html")
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"hunter" not in stored
    assert TOKEN.encode() not in stored
    assert td.Run.open(tmp_path).launches[0]["command"].endswith(" --lr 0.1")


def test_settings_that_only_resemble_secrets_are_kept():
    config = {"pad_token": "PAD", "max_tokens": 5, "tokenizer": "gpt2", "eos_token_id": 2}
    config |= {"token": True, "key": "image", "forward_pass": "one", "author": "me", "bypass": 1}
    config |= {"url": "https://example.org:80/model@main?part=2", "name": "sk-learn-baseline"}
    assert td.Run("unused", config=config).config == config


def test_each_commit_and_command_is_recorded(tmp_path, monkeypatch):
    def git(arguments):
        identity = "git -c user.name=a -c user.email=a@example.org -c commit.gpgsign=false"
        command = shlex.split(f"{identity} {arguments}")
        return subprocess.check_output(command, cwd=tmp_path / "code", text=True).strip()

    main = ModuleType("__main__")
    main.__file__ = str(script := tmp_path / "code" / "train.py")
    script.parent.mkdir(), script.write_text("one")
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.setattr(sys, "argv", [main.__file__, "--name", "a b"])
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    train(run := script.parent / "run")
    git("init -q"), git("add train.py"), git("commit -qm first")
    train(run, epochs=2), train(run, epochs=3)
    script.write_text("edited")
    train(run, epochs=4)
    states = [(None, None), (git("rev-parse HEAD"), False), (git("rev-parse HEAD"), True)]
    assert td.Run.open(run).launches == [
        {"command": "train.py --name 'a b'", "commit": commit, "dirty": dirty}
        for commit, dirty in states
    ]


def test_each_trainer_gets_the_next_number(tmp_path):
    (tmp_path / "a-7").mkdir(), (tmp_path / "a-b-9").mkdir()
    run = td.Run(tmp_path / "a", numbered=True)
    first, second = toys.trainer(run=run), toys.trainer(run=run)
    toys.fit(first, DATA, epochs=1), toys.fit(second, DATA, epochs=2)
    assert [len(td.Run.open(tmp_path / name).history.rows) for name in ("a-8", "a-9")] == [1, 2]
    assert run.path == second.run_folder == tmp_path / "a-9"
    with pytest.raises(td.SettingError, match="always new"):
        td.Run(tmp_path, resume=True, numbered=True)


def test_no_number_is_taken_twice(tmp_path):
    def take(_):
        return td.Run(tmp_path / "runs" / "a", numbered=True).take_number(Group()).path

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(take, range(40)))) == 40


def test_all_ranks_get_the_same_number(on_ranks):  # noqa: F811
    assert on_ranks(configured.numbered_runs, 2, "ddp") == [["a-1", "a-2"]] * 2
