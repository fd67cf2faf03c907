"""Sharded checkpoints: who writes what, who can read it, and what a failure leaves."""

import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import jobs
import pytest
import torch
import torch.distributed.checkpoint as dcp
from jobs import assert_close, network
from safetensors.torch import load_file
from shard_jobs import (
    one_disk_fills,
    one_epoch,
    resumes_format_1,
    saved_by_hand,
    three_epochs,
)

import treadle as td

on_ranks = jobs.on_ranks
pytestmark = pytest.mark.timeout(400)


def test_any_world_size_reads_what_three_ranks_wrote(on_ranks, tmp_path):
    wanted = on_ranks(one_epoch, 3, "fsdp", run := tmp_path / "run")[0]
    checkpoint = td.Run.open(run).checkpoints[0]
    files = sorted((checkpoint.path / "shards").iterdir())
    assert {file.name[:11] for file in files} == {f"shard-0000{rank}" for rank in (1, 2, 3)}
    parts = [each["model/0.weight"] for each in map(load_file, files) if "model/0.weight" in each]
    assert [len(part) for part in parts] == [3, 3, 1]
    assert_close(torch.cat(parts).numpy(), wanted["0.weight"], 0)

    plain = network().state_dict()
    with warnings.catch_warnings(action="ignore"):
        dcp.load(plain, storage_reader=dcp.HuggingFaceStorageReader(str(files[0].parent)))
    torch.testing.assert_close(checkpoint.weights(), dict(plain), rtol=0, atol=0)

    unbroken = three_epochs("auto", tmp_path / "unbroken")
    assert_close(three_epochs("auto", shutil.copytree(run, tmp_path / "one")), unbroken, 1e-5)
    for kind in ("fsdp", "ddp"):
        found = on_ranks(three_epochs, 2, kind, shutil.copytree(run, tmp_path / kind))
        assert_close(found[0], unbroken, 1e-5)

    whole = files[-1].read_bytes()
    offset = whole.index(b"saved_offsets") + len(b'saved_offsets\\": [')
    for at in (0, offset, len(whole) - 1):
        files[-1].write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(td.RunError, match=f"{files[-1].name} is damaged"):
            checkpoint.state(), checkpoint.weights()
    files[-1].unlink()
    with pytest.raises(td.RunError, match=f"{files[-1].name} is missing"):
        checkpoint.state(), checkpoint.weights()


def test_save_writes_a_plain_models_weights(on_ranks, tmp_path):
    wanted = on_ranks(saved_by_hand, 2, "fsdp", tmp_path)[0]
    for found in (
        load_file(tmp_path / "saved/model.safetensors"),
        load_file(tmp_path / "saved.safetensors"),
        torch.load(tmp_path / "saved.pt", weights_only=True)["model"],
    ):
        assert_close({key: value.numpy() for key, value in found.items()}, wanted, 0)
    assert not list(tmp_path.glob(".*"))


def test_a_failure_in_one_ranks_background_write_reaches_all(on_ranks):
    on_ranks(one_disk_fills, 2, "fsdp")


def test_a_run_that_two_ranks_wrote_in_format_1_resumes_in_shards(on_ranks, tmp_path):
    stored = Path(__file__).parents[2] / "fixtures/runs_0_2_0/two_ranks"
    on_ranks(resumes_format_1, 2, "fsdp", shutil.copytree(stored, tmp_path / "run"))


@pytest.mark.skipif(sys.platform != "linux", reason="It forks.")
@pytest.mark.slow
def test_a_sharded_run_that_is_killed_ends_on_the_same_bits():
    script = Path(__file__).parents[3] / "benchmarks/kills.py"
    command = [sys.executable, str(script), "--kills=2", "--ranks=2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("2 kills")
