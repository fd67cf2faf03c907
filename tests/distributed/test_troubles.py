"""Resumes, signals and failures, on real ranks."""

# ruff: noqa: F811

import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import jobs
import numpy as np
import pytest
import troubles
from jobs import on_ranks  # noqa: F401

import treadle as td
from treadle.distributed import launch

# These have to do with gradients or weights. The others go the same way under every strategy.
PER_STRATEGY = [
    "a_signal_to_one_saves_and_the_resume_is_bit_for_bit",
    "each_process_gets_its_own_attributes_back",
    "an_error_in_one_releases_the_others",
    "the_clock_of_one_decides_for_all",
    "one_process_prints_and_writes",
    "draws_differ_while_weights_and_seeds_start_alike",
    "a_frozen_batch_norm_keeps_its_bits",
    "each_holds_its_part",
    "all_fall_back_to_the_tier_of_one_that_cannot_compile",
]
CASES = [
    *((job, 2, "ddp") for job in troubles.JOBS.values()),
    *((troubles.JOBS[name], 2, "fsdp") for name in PER_STRATEGY),
    (troubles.an_error_in_one_releases_the_others, 2, "buckets"),
    (troubles.all_fall_back_to_the_tier_of_one_that_cannot_compile, 2, "buckets"),
    (troubles.ranks_take_their_own_branches_between_regions, 2, "buckets"),
    (troubles.buckets_are_sent_during_the_last_backward_pass, 2, "buckets"),
    (troubles.an_error_in_the_backward_pass_is_printed_and_releases_the_others, 3, "buckets"),
    (troubles.a_resume_adds_up_in_the_same_order, 3, "buckets"),
]


@pytest.mark.parametrize(("job", "size", "kind"), CASES)
def test_the_job_passes_and_the_ranks_agree(on_ranks, job, size, kind):
    first, *others = on_ranks(job, size, kind)
    troubles.assert_same(others, [first] * len(others))


def test_a_subgroup_has_ranks_and_collectives_of_its_own(on_ranks):
    found = on_ranks(troubles.collectives_stay_within_a_subgroup, 3, "ddp")
    assert found == [(0, 1, 0, 0), (0, 5, 1, 2), (1, 5, 1, 2)]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_run_resumes_at_the_same_sample_at_another_world_size(on_ranks, tmp_path, kind):
    wanted = troubles.long_fit("auto", tmp_path / "unbroken", jobs.rows(), noisy=False)
    troubles.interrupted(kind, tmp_path / "one", jobs.rows(), noisy=False)
    found = on_ranks(troubles.a_run_of_one_process_goes_on_in_many, 2, kind, tmp_path / "one")
    jobs.assert_close(found, [wanted] * 2, 1e-5)
    on_ranks(troubles.a_run_of_many_is_left_for_one, 2, kind, tmp_path / "two")
    with pytest.warns(td.TreadleWarning, match="not bit for bit.*was '2"):
        found = troubles.long_fit("auto", tmp_path / "two", jobs.rows(), noisy=False)
    jobs.assert_close(found, wanted, 1e-5)


def test_launch_raises_the_error_of_the_process_that_failed():
    with pytest.raises(KeyError, match="its own") as caught:
        td.launch(troubles.crash, 2, "fsdp")  # The other is inside FSDP, waiting for weights.
    assert "On rank 1" in caught.value.__notes__[0]


def test_ctrl_c_reaches_the_workers_which_save(tmp_path):
    with pytest.raises(KeyboardInterrupt) as caught:
        td.launch(troubles.interrupt_the_launcher, 2, tmp_path)
    assert caught.value.code == 130
    assert td.Run.open(tmp_path).checkpoint().info["ending"] == "interrupted"


def test_ctrl_c_on_windows_leaves_the_workers_time_to_save(tmp_path, monkeypatch):
    kill = os.kill  # On Windows, it ends a process whatever the signal.
    monkeypatch.setattr(launch, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(os, "kill", lambda pid, number: kill(pid, signal.SIGKILL))
    with pytest.raises(KeyboardInterrupt):
        td.launch(troubles.interrupt_the_launcher, 1, tmp_path, True)
    assert td.Run.open(tmp_path).checkpoint().info["ending"] == "interrupted"


@pytest.mark.slow
def test_two_agents_restart_a_killed_worker_and_end_on_the_same_bits(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1",
        "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1",
        "--max-restarts=3", troubles.__file__, str(tmp_path),
    ]  # fmt: skip
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    agents = [subprocess.Popen(command, env=environment) for _ in range(2)]
    try:
        assert [agent.wait(300) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert (tmp_path / "died").exists()
    wanted = dict(np.load(tmp_path / "unbroken-0-of-2.npz"))
    for rank in range(2):
        troubles.assert_same(dict(np.load(tmp_path / f"broken-{rank}-of-2.npz")), wanted)
