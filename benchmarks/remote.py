"""How long checkpoints stall training, for a run in a local folder and one on a local S3 server."""

import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from unittest import mock

import fsspec
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td

HOST = "127.0.0.1"
EVERY, SAVES, PAIRS = 20, 4, 3


class Clock(td.Callback):
    """Notes when each update begins and ends."""

    def __init__(self):
        self.starts, self.ends = [], []

    def before_step(self, trainer):
        self.starts.append(time.perf_counter())

    def after_step(self, trainer):
        self.ends.append(time.perf_counter())


@contextlib.contextmanager
def s3_server():
    """Yield the `storage_options` of a moto server in another process, with one bucket."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(port)]
    options = {"endpoint_url": f"http://{HOST}:{port}", "key": "dummy", "secret": "dummy"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection((HOST, port)):
                    break
                time.sleep(0.1)
            fsspec.filesystem("s3", **options).mkdir("bench")
            yield options
        finally:
            server.terminate()


def measure(path, options):
    """Return each checkpoint's stall, the loop's seconds, and those after its last update."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3)))
    data, clock = (torch.randn(256 * 100, 1024),) * 2, Clock()
    run = td.Run(path, save_every=EVERY, storage_options=options)
    trainer = td.Trainer(model, F.mse_loss, compile=False, run=run, callbacks=[clock])
    trainer.fit(data, steps=EVERY * SAVES + 10, batch_size=256, progress=False)
    stalls = [clock.starts[n] - clock.ends[n - 1] for n in range(EVERY, len(clock.ends), EVERY)]
    return stalls, clock.ends[-1] - clock.starts[1], time.perf_counter() - clock.ends[-1]


def main():
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads - 1, 1))  # The server needs a core.
    found = [], []
    with tempfile.TemporaryDirectory() as scratch:
        environment = {
            "TREADLE_CACHE": f"{scratch}/cache",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": HOST,
        }
        with mock.patch.dict(os.environ, environment), s3_server() as options:
            for pair in range(PAIRS):
                sides = (f"{scratch}/{pair}", None), (f"s3://bench/{pair}", options)
                for side in (pair % 2, 1 - pair % 2):
                    found[side].append(measure(*sides[side]))
    torch.set_num_threads(threads)
    print("\n### remote\n\n| 38 MB checkpoints | Local | S3 | Ratio |\n|---|--:|--:|--:|")
    rows = {
        "Stall of a checkpoint, ms (target: 1.2x)": lambda each: [1e3 * s for s in each[0]],
        "First to last update, s": lambda each: [each[1]],
        "From there until `fit` returns, s": lambda each: [each[2]],
    }
    for title, values in rows.items():
        local, remote = (statistics.median(v for e in side for v in values(e)) for side in found)
        print(f"| {title} | {local:.2f} | {remote:.2f} | {remote / local:.2f}x |")
