import sys

import pytest
import torch
import toys
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle as td
from treadle.diagnose import batch_size_finder
from treadle.diagnose.memory import available_memory
from treadle.errors import SettingError

DATA = toys.classes(40)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


class Limited(nn.Module):
    """Raises `error` for a batch of more rows than `limit()`."""

    def __init__(self, limit, error=None):
        super().__init__()
        self.limit, self.error = limit, error or torch.OutOfMemoryError("CUDA out of memory")

    def forward(self, x):
        if len(x) > self.limit():
            raise type(self.error)(*self.error.args)
        return x


def limited(limit, error=None, *more, **arguments):
    return toys.trainer(toys.mlp(3, Limited(lambda: limit, error), *more), **arguments)


@pytest.fixture(autouse=True)
def free(monkeypatch):
    """Set the host's free memory. Collecting all of pytest's objects would take long."""
    monkeypatch.setattr(batch_size_finder.gc, "collect", lambda: 0)

    def set_to(count):
        monkeypatch.setattr(batch_size_finder, "available_memory", lambda: count)

    set_to(10**9)
    return set_to


@pytest.mark.parametrize(
    ("limit", "error", "expected"),
    [(1, None, 1), (11, RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), 11), (99, None, 40)],
)
def test_it_finds_the_limit(limit, error, expected):
    assert limited(limit, error).find_batch_size(DATA) == expected


def test_it_counts_the_optimizers_state():
    model = toys.mlp(3, Limited(lambda: 5 if trainer.optimizer.state else 7))
    trainer = toys.trainer(model, optimizer="adam")
    assert trainer.find_batch_size(DATA, largest=9) == 5


def test_it_leaves_no_trace(tmp_path):
    def trained(search):
        torch.manual_seed(0)
        run = tmp_path / str(search)
        trainer = limited(6, None, nn.Dropout(), callbacks=[td.CSVLogger()], run=run)
        if search:
            assert trainer.find_batch_size(DATA) == 6
            assert not list(run.glob("*"))
        history = toys.fit(trainer, DATA, batch_size=4)
        return trainer.model.state_dict(), history.steps["loss"].tolist(), torch.rand(1)

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


def test_a_cpu_keeps_within_its_memory_when_the_need_is_cubic(free, monkeypatch):
    needs = []

    def cubic(fit):
        needs.append(fit.keywords["batch_size"] ** 3 * 1000)
        return needs[-1]

    monkeypatch.setattr(batch_size_finder, "peak_memory", cubic)
    free(10_000_000)
    # Half of that lies between 17 ** 3 and 18 ** 3 kilobytes.
    assert toys.trainer().find_batch_size(DATA) == 17
    assert max(needs) < 10_000_000


def test_a_cpu_goes_by_the_memory_that_is_really_used():
    def hungry(prediction, target):  # 12 MB a sample, held until the backward pass.
        return (prediction[:, :1] * 0).expand(-1, 3_000_000).exp().sum()

    assert toys.trainer(loss=hungry).find_batch_size(DATA, largest=2) == 2
    with pytest.raises(SettingError, match="Not even a batch of 1"):
        toys.trainer(loss=hungry).find_batch_size(DATA, memory=5_000_000)


def test_other_errors_are_raised():
    with pytest.raises(KeyError):
        limited(2, KeyError("mine")).find_batch_size(DATA)


@pytest.mark.parametrize(
    ("available", "data", "memory", "message"),
    [
        (10**9, DataLoader(TensorDataset(*DATA)), None, "already batched"),
        (10**9, DATA, 10**9, "at most half"),
        (10**9, DATA, "1GB", "memory must be a finite number"),
        (None, DATA, None, "only on Linux"),
        (100, DATA, None, "could get the process killed"),
    ],
)
def test_refusals(free, available, data, memory, message):
    free(available)
    with pytest.raises(SettingError, match=message):
        toys.trainer().find_batch_size(data, memory=memory)


def test_the_limit_of_an_enclosing_cgroup_counts(tmp_path):
    assert available_memory(tmp_path) is None
    for name, text in {
        "proc/meminfo": "MemTotal: 90 kB\nMemAvailable: 50 kB\n",
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "9000\n",
        "sys/fs/cgroup/job/memory.current": "5000\n",
        "sys/fs/cgroup/job/memory.stat": "anon 4000\ninactive_file 700\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == 9000 - 5000 + 700
