"""The pieces that need no second process."""

import copy

import jobs
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import BatchSampler, DistributedSampler

import treadle as td
from treadle.data import open_source
from treadle.distributed.batch_shards import Portion, PortionOrder, UnpaddedBatches, can_cut, cut
from treadle.distributed.sync_batch_norm import SyncedBatchNorm
from treadle.model.overrides import replaced
from treadle.process_group import Group


@given(st.integers(1, 40), st.integers(1, 12), st.integers(2, 5), st.integers(1, 2))
def test_the_shares_that_count_make_up_each_batch(rows, batch_size, size, least):
    def opened():
        return open_source(
            torch.arange(rows), name="train", batch_size=batch_size, shuffle=True, training=True,
            device=torch.device("cpu"), dtype=torch.float32,
        )  # fmt: skip

    whole = list(opened().epoch(3))
    joined = [[] for _ in whole]
    for rank in range(size):
        source = opened()
        order = PortionOrder(source.order, Portion(rank, size, least))
        source.narrow(lambda _, order=order: order)
        for number, (share, batch) in enumerate(zip(source.epoch(3), whole, strict=True)):
            assert len(share) >= min(least, len(batch))
            joined[number] += share.tolist() if order.counts(number) else []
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
def test_shared_batch_norm_equals_torchs(options):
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
