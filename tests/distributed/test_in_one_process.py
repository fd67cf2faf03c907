"""The pieces that need no second process."""

import copy
import sys
from datetime import timedelta
from threading import Event

import jobs
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import BatchSampler, DistributedSampler

import treadle as td
from treadle.data import open_source
from treadle.distributed import process_group
from treadle.distributed.batch_shards import Shard, ShardOrder, UnpaddedBatches, can_cut, cut
from treadle.distributed.reducer import Reducer
from treadle.distributed.sync_batch_norm import SyncedBatchNorm
from treadle.model.overrides import replaced
from treadle.process_group import Group


@given(st.integers(1, 40), st.integers(1, 12), st.integers(2, 5), st.integers(1, 2))
def test_the_shards_that_count_make_up_each_batch(rows, batch_size, size, least):
    def opened():
        return open_source(
            torch.arange(rows), name="train", batch_size=batch_size, shuffle=True, training=True,
            device=torch.device("cpu"), dtype=torch.float32,
        )  # fmt: skip

    whole = list(opened().epoch(3))
    joined = [[] for _ in whole]
    for rank in range(size):
        source = opened()
        order = ShardOrder(source.order, Shard(rank, size, least))
        source.narrow(lambda _, order=order: order)
        for number, (shard, batch) in enumerate(zip(source.epoch(3), whole, strict=True)):
            assert len(shard) >= min(least, len(batch))
            joined[number] += shard.tolist() if order.counts(number) else []
    assert joined == [batch.tolist() for batch in whole]


def test_only_batches_with_a_row_for_each_sample_are_cut():
    batch = ({"x": torch.arange(3), "text": ["a", "b", "c"], "flag": True}, torch.tensor(7))
    assert can_cut(batch, 3)
    assert cut(batch, slice(2, 3), 3) == ({"x": 2, "text": ["c"], "flag": True}, 7)
    ragged = [torch.ones(length) for length in (3, 1, 2)]
    assert can_cut({"tokens": ragged}, 3)
    assert cut({"tokens": ragged}, slice(1, 2), 3) == {"tokens": [torch.ones(1)]}
    images = [torch.ones(3, 2)] * 3
    for other in (torch.ones(2, 3), images, object(), pack_sequence(images)):
        assert not can_cut((torch.ones(3), other), 3)


@pytest.mark.parametrize(("rows", "size"), [(7, 2), (10, 3), (9, 3)])
def test_the_batches_of_all_ranks_hold_each_sample_once(rows, size):
    samplers = (DistributedSampler(range(rows), size, rank) for rank in range(size))
    batchers = (UnpaddedBatches(BatchSampler(sampler, 3, False), 1) for sampler in samplers)
    assert sorted(row for batcher in batchers for batch in batcher for row in batch) == [
        *range(rows)
    ]


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False}])
def test_synchronised_batch_norm_equals_torchs(options):
    layer = nn.BatchNorm2d(3, **options).double()
    reference = copy.deepcopy(layer)
    x = (torch.randn(4, 3, 2, 2, dtype=torch.float64) + 5).requires_grad_()
    with replaced(SyncedBatchNorm(layer, Group(), True).forwards):
        found = layer(x)
    outputs = found, reference(x)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in outputs))
    torch.testing.assert_close(layer.state_dict(), reference.state_dict())


@pytest.mark.parametrize("compile", [False, True])
def test_recomputing_changes_no_result_and_leaves_no_trace(compile, quick_compiler):
    def fitted(parallel):
        torch.manual_seed(0)
        model = jobs.network(nn.Sequential(nn.Tanh(), nn.BatchNorm1d(7), nn.Linear(7, 7))).double()
        found = jobs.fitted(jobs.make(parallel, model, compile=compile), jobs.rows(), batch_size=6)
        assert "forward" not in vars(model[1])
        return found

    jobs.assert_close(fitted(td.DDP(recompute="1")), fitted("auto"), 1e-7)


def test_a_recomputed_module_runs_again_with_the_same_draws():
    model, seen = jobs.network(nn.Sequential(nn.Dropout(0.5), nn.Linear(7, 7))), []
    model[1][1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    jobs.make(td.FSDP(recompute=nn.Sequential), model).fit(jobs.rows(), progress=False)
    first, again = seen
    assert torch.equal(first, again)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jobs.make("zero"), "parallel='zero' is unknown"),
        (lambda: jobs.make(td.DDP(recompute="blocks.*")), r"matches no module.*\['0', '1', '2'\]"),
        (lambda: td.DDP(timeout=0), "timeout=0 must be"),
        (lambda: td.FSDP(sync_batch_norm="yes"), "must be True or False"),
        (lambda: td.launch(print, 0), "processes=0 must be"),
        (lambda: td.launch(lambda: None, 2), "top level of a module"),
    ],
)
def test_bad_settings_are_named(mistake, message):
    with pytest.raises(td.SettingError, match=message):
        mistake()


@pytest.fixture
def world_of_one(monkeypatch):
    """Starts the default process group when called, and runs the exit handlers at the end."""
    at_exit = []
    monkeypatch.setattr(process_group.atexit, "register", lambda *call: at_exit.append(call))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    yield lambda: process_group.start(dist.HashStore(), 0, 1)
    for function, *arguments in reversed(at_exit):
        function(*arguments)
    assert not dist.is_initialized()


@pytest.mark.skipif(dist.is_nccl_available(), reason="needs a build of torch without NCCL")
def test_a_gpu_without_nccl_uses_gloo(world_of_one, monkeypatch):
    chosen = []
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(process_group, "_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "set_device_index", chosen.append)
    world_of_one()
    assert (dist.get_backend(), chosen) == ("gloo", [1])


def test_a_group_outlives_its_world(world_of_one):
    world_of_one()
    group = process_group.DistributedGroup(timedelta(seconds=60))
    group.all_reduce(torch.ones(1))
    dist.destroy_process_group()
    world_of_one()
    group.abort()
    assert group.broken


def test_an_error_is_printed_before_an_abort_that_hangs(world_of_one, monkeypatch, caplog):
    def hang(link):
        printed.append(caplog.text)
        released.wait()

    world_of_one()
    group, printed, released = process_group.DistributedGroup(timedelta(seconds=60)), [], Event()
    with monkeypatch.context() as patch:
        patch.setattr(process_group, "ABORT_SECONDS", 0.2)
        patch.setattr(process_group, "abort_process_group", hang)
        patch.setattr(dist, "destroy_process_group", None)  # Under NCCL it is a collective.
        with pytest.raises(MemoryError), group.together():
            raise MemoryError("out of memory")
    released.set()
    assert "rank 0 failed with MemoryError: out of memory" in printed[0]


def test_an_error_in_the_communication_hook_keeps_its_type(world_of_one):
    def factor():
        raise td.DataError("its samples cannot be counted")

    world_of_one()
    group, layer = process_group.DistributedGroup(timedelta(seconds=60)), nn.Linear(2, 1)
    reducer = Reducer(dict(layer.named_parameters()), group)
    with group.together(), pytest.raises(td.DataError, match="cannot be counted"):
        reducer.overlap(layer(torch.ones(2)).sum(), factor, {}).backward()
    reducer.close()
