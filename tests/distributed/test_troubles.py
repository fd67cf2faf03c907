"""Resumes, signals and failures, in real processes."""

import os
import socket
import subprocess
import sys

import jobs
import numpy as np
import pytest
import troubles

import treadle as td

KINDS = ("ddp", "fsdp")
pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("troubles")


@pytest.fixture(scope="module")
def results(folder):
    for kind in KINDS:
        place = folder / kind / "a_run_of_one_process_goes_on_in_many"
        troubles.interrupted(kind, place, jobs.rows(), noisy=False)
    return td.launch(
        jobs.run_all, 2, troubles.JOBS, dict.fromkeys(KINDS, (*troubles.JOBS,)), folder
    )


@pytest.mark.parametrize("parallel", KINDS)
@pytest.mark.parametrize("name", troubles.JOBS)
def test_the_job_passes_and_the_processes_agree(results, name, parallel):
    troubles.assert_same(*jobs.results_of(results, parallel, name))


@pytest.mark.parametrize("parallel", KINDS)
def test_a_run_goes_on_at_the_same_sample_in_another_number(results, folder, tmp_path, parallel):
    wanted = troubles.long_fit("auto", tmp_path, jobs.rows(), noisy=False)
    jobs.assert_close(results[0][parallel, "a_run_of_one_process_goes_on_in_many"], wanted, 1e-5)
    left = folder / parallel / "a_run_of_many_is_left_for_one"
    with pytest.warns(td.TreadleWarning, match="not bit for bit.*processes was '2"):
        jobs.assert_close(troubles.long_fit("auto", left, jobs.rows(), noisy=False), wanted, 1e-5)


def test_launch_raises_the_error_of_the_process_that_failed():
    with pytest.raises(KeyError, match="its own") as caught:
        td.launch(troubles.crash, 2, "fsdp")  # The other is inside FSDP, waiting for weights.
    assert "In process 1" in caught.value.__notes__[0]


def test_ctrl_c_reaches_the_workers_which_save(tmp_path):
    with pytest.raises(KeyboardInterrupt) as caught:
        td.launch(troubles.interrupt_the_launcher, 2, tmp_path)
    assert caught.value.code == 130
    assert td.Run.open(tmp_path).checkpoint().info["ending"] == "interrupted"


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
