import errno
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from treadle.checkpoint import files
from treadle.checkpoint.format.checkpoint import OWN_FILES, read_checkpoint
from treadle.checkpoint.format.writer import write_checkpoint
from treadle.errors import RunError


def saved(path, *contents):
    write_checkpoint(path, *contents)
    return read_checkpoint(path)


def write(path, step):
    weights, state = {"w": torch.full((3,), float(step))}, {"m": torch.ones(2), "step": step}
    return saved(path, weights, state, {"step": step, "loss": float("inf")})


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_plain_pytorch_loads_tied_weights_and_they_are_written_once(tmp_path):
    model = nn.Sequential(nn.Embedding(100, 50), nn.Linear(50, 100), nn.BatchNorm1d(100))
    model[1].weight = model[0].weight
    weights = model.state_dict()
    checkpoint = saved(tmp_path / "c", weights, {"model": model.state_dict()}, {})
    torch.testing.assert_close(load_file(tmp_path / "c/model.safetensors"), dict(weights))
    torch.testing.assert_close(checkpoint.state()["model"], weights)
    assert (tmp_path / "c/state.safetensors").stat().st_size < 100


def test_weights_that_safetensors_cannot_hold(tmp_path):
    weights = {"graph": torch.eye(2).to_sparse(), "_extra_state": {"n": 1}, "w": torch.ones(1)}
    torch.testing.assert_close(saved(tmp_path, weights, None, {}).weights(), weights)


def test_loaded_tensors_do_not_depend_on_the_file(tmp_path):
    weights = write(tmp_path, 1).weights()
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(200))
    assert weights["w"].tolist() == [1, 1, 1]


def test_replacing_keeps_a_users_file(tmp_path):
    write(tmp_path / "c", 1)
    (tmp_path / "c/notes.txt").write_text("mine")
    write(tmp_path / "c", 2)
    assert read_checkpoint(tmp_path / "c").info == {"step": 2, "loss": float("inf")}
    assert names(tmp_path) == ["c"]
    assert (tmp_path / "c/notes.txt").read_text() == "mine"


def test_death_between_the_renames_of_a_replacement(tmp_path):
    write(tmp_path / "c", 1)
    (tmp_path / "c").rename(tmp_path / ".c.replaced")
    assert read_checkpoint(tmp_path / "c").state()["step"] == 1
    write(tmp_path / "c", 2)
    assert names(tmp_path) == ["c"]


@pytest.mark.parametrize("target", ["", "model.safetensors"])
def test_other_things_are_never_replaced(tmp_path, target):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(RunError, match="is not a checkpoint that can be replaced"):
        write(tmp_path / target, 1)
    assert (tmp_path / "model.safetensors").read_text() == "mine"


@pytest.mark.parametrize(
    ("owner", "function", "call"),
    [(Path, "open", n) for n in range(1, 8)]
    + [(os, "fsync", n) for n in range(5)]
    + [(Path, "rename", 0), (Path, "replace", 0), (Path, "replace", 1)],
)
def test_a_full_disk_leaves_the_old_one_and_no_litter(tmp_path, monkeypatch, owner, function, call):
    write(tmp_path / "c", 1)
    real, calls = getattr(owner, function), iter(range(100))

    def failing(*args, **kwargs):
        if next(calls) == call:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(owner, function, failing)
        with pytest.raises(RunError, match=r"Could not write .*No space left"):
            write(tmp_path / "c", 2)
    assert read_checkpoint(tmp_path / "c").state()["step"] == 1
    assert names(tmp_path) == ["c"]


@pytest.mark.parametrize("name", OWN_FILES)
def test_any_damage_is_named(tmp_path, name):
    write(tmp_path, 1)
    path = tmp_path / name
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in [*flipped, whole[:-1], b"", b"[1]"]:
        path.write_bytes(damaged)
        with pytest.raises(RunError, match=f"{name} is damaged"):
            read_checkpoint(tmp_path).verify()
    path.unlink()
    with pytest.raises(RunError, match=f"{name} is missing"):
        read_checkpoint(tmp_path).verify()


def test_a_newer_format(tmp_path):
    manifest = files.seal({"format": "treadle checkpoint", "version": 99})
    (tmp_path / "checkpoint.json").write_bytes(manifest)
    with pytest.raises(RunError, match=r"checkpoint\.json is in format 99, newer .* Upgrade"):
        read_checkpoint(tmp_path)
