"""Run small jobs on several ranks, and the models and data that they use."""

import os
import signal
import threading
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import Client, Listener, wait

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tiered import without_building
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import treadle as td
from treadle.compile.internals import compiler
from treadle.distributed import reducer

JOB_SECONDS = 300
_RUNNING = {}


def attempt(job, kind, folder):
    """Return a job's result, or else its traceback.

    The kind "buckets" is DDP with buckets so small that any model fills several.
    """
    compiler.inductor = without_building
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        if kind == "buckets":
            patch.setattr(reducer, "BUCKET_BYTES", 16)
        try:
            return job("ddp" if kind == "buckets" else kind, folder)
        except (Exception, SystemExit, pytest.fail.Exception):
            return RuntimeError(traceback.format_exc())


class Ranks:
    """Processes that run one job after another, so that tests share their start-up."""

    def __init__(self, size):
        with Listener(backlog=size) as listener:
            self._thread = threading.Thread(target=self._launch, args=(size, listener.address))
            self._thread.start()
            pipes = [listener.accept() for _ in range(size)]
        _, self._pids, self._pipes = zip(*sorted((*p.recv(), p) for p in pipes), strict=True)

    @staticmethod
    def _launch(size, address):
        with suppress(td.ParallelError):  # `kill` has been called.
            td.launch(_serve, size, address)

    def run(self, job, kind, folder):
        """Return each rank's result. After an error, the others may be stuck, and are left out."""
        for pipe in self._pipes:
            pipe.send((job, kind, folder))
        found, patience = {}, JOB_SECONDS
        while (left := set(self._pipes) - set(found)) and (ready := wait(left, patience)):
            found |= {pipe: pipe.recv() for pipe in ready}
            patience = 3 if any(isinstance(r, Exception) for r in found.values()) else patience
        return [found.get(pipe, TimeoutError("A rank did not finish.")) for pipe in self._pipes]

    def kill(self):
        for pid in self._pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def close(self):
        for pipe in self._pipes:
            pipe.close()
        self._thread.join()


def _serve(address):
    with Client(address) as pipe, suppress(EOFError):
        pipe.send((dist.get_rank(), os.getpid()))
        while True:
            pipe.send(attempt(*pipe.recv()))


@pytest.fixture
def on_ranks(request, tmp_path):
    """A function that returns each rank's `job(parallel, folder)`. Import it into a test file."""

    def run(job, size, kind, folder=tmp_path / "ranks"):
        if size not in _RUNNING:
            _RUNNING[size] = Ranks(size)
            request.config.add_cleanup(_RUNNING[size].close)
        try:
            found = _RUNNING[size].run(job, kind, folder)
            if errors := [str(each) for each in found if isinstance(each, Exception)]:
                pytest.fail("\n".join(errors), pytrace=False)
        except BaseException:
            _RUNNING.pop(size).kill()
            raise
        return found

    return run


def assert_close(found, wanted, tolerance):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = [found[key] for key in wanted], list(wanted.values())
    if isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_close(*pair, tolerance)
    elif isinstance(wanted, float | np.ndarray):
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, strict=True)
    else:
        assert found == wanted


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def rows(count=23, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 4, generator=generator), torch.randint(
        3, (count,), generator=generator
    )


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), *middle, nn.Tanh(), nn.Linear(7, 3))


def make(parallel, model=None, loss=F.cross_entropy, **options):
    options = {"lr": 0.02, "seed": 0, "metrics": ["accuracy"], "compile": False} | options
    return td.Trainer(model or network(), loss, parallel=parallel, **options)


def weights(trainer):
    whole = trainer.model.state_dict().items()
    return {
        k: (v.full_tensor() if hasattr(v, "full_tensor") else v).numpy().copy() for k, v in whole
    }


def outcome(trainer):
    table = [{k: v for k, v in row.items() if k != "seconds"} for row in trainer.history.rows]
    return {"weights": weights(trainer), "rows": table, "step": trainer.state.step}


def fitted(trainer, *data, **options):
    trainer.fit(*data, **{"epochs": 2, "progress": False} | options)
    return outcome(trainer)


class Samples(Dataset):
    def __init__(self, count=23):
        self.x, self.y = rows(count)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*rows(), strict=True)


def batches(count=23, size=5):
    return list(zip(*(tensor.split(size) for tensor in rows(count)), strict=True))
