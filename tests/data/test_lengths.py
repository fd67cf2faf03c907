import numpy as np
import pytest
import torch
import torch.nn.functional as F
from data.sources import NoisyStream, opened, plain
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import treadle as td
from treadle.distributed.batch_shards import Shard, ShardOrder


def sequences(count):
    lengths = np.random.default_rng(0).integers(1, 100, count)
    return [(torch.full((length,), float(row)), row) for row, length in enumerate(lengths)]


def pad(samples):
    values, rows = zip(*samples, strict=True)
    return pad_sequence(values, batch_first=True), torch.tensor(rows)


def grouped(samples, by=True, **options):
    options = {"batch_size": 8, "shuffle": True, "training": True} | options
    return opened(td.Batches(samples, pad, group_by_length=by), **options)


def test_padding_shrinks_and_batches_change_between_epochs():
    samples = sequences(803)
    source, real = grouped(samples), sum(len(values) for values, _ in samples)
    first, second = list(source.epoch(0)), list(source.epoch(1))
    assert sum(values.numel() for values, _ in first) < 1.05 * real
    assert sum(values.numel() for values, _ in grouped(samples, False).epoch(0)) > 1.6 * real
    sets = [{frozenset(rows.tolist()) for _, rows in epoch} for epoch in (first, second)]
    assert not sets[0] & sets[1]
    widths = [values.shape[1] for values, _ in first]
    assert widths[0] == max(widths)
    assert abs(np.corrcoef(widths[1:], widths[:-1])[0, 1]) < 0.3


@settings(max_examples=60, deadline=None)
@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 3), st.booleans(), st.booleans())
def test_each_sample_comes_once_and_ranks_share_the_same_batches(count, size, ranks, by, drop):
    drop = drop and count >= size
    order = grouped(sequences(count), by, batch_size=size, drop_last=drop).order
    batches = [order.of_batch(1, number) for number in range(order.batches)]
    rows = [row for batch in batches for row in batch]
    assert len(rows) == len(set(rows)) == (count - count % size if drop else count)
    shards = [ShardOrder(order, Shard(rank, ranks)) for rank in range(ranks)]
    for number, batch in enumerate(batches):
        real = [each.of_batch(1, number) for each in shards if each.counts(number)]
        assert [row for part in real for row in part] == batch


def test_every_way_to_give_lengths_agrees_and_resumes():
    samples = sequences(50)
    lengths = [len(values) for values, _ in samples]
    wanted = plain(grouped(samples).epoch(2))
    for by in lengths, torch.tensor(lengths), lambda sample: len(sample[0]):
        assert plain(grouped(samples, by).epoch(2, 3)) == wanted[3:]
    assert grouped(samples, lengths[::-1]).fingerprint() != grouped(samples).fingerprint()


def test_results_keep_the_order_of_the_input():
    class First(nn.Linear):
        def forward(self, values):
            return values[:, 0] + 0 * self.bias

    samples = [(values, 0.0) for values, _ in sequences(30)]
    data = td.Batches(samples, pad, group_by_length=True)
    trainer = td.Trainer(First(1, 1), F.l1_loss)
    assert trainer.predict(data, batch_size=4).tolist() == list(range(30))
    losses = trainer.evaluate(data, batch_size=4, per_sample=True)["losses"]
    assert losses.tolist() == list(range(30))


def test_split_divides_the_lengths():
    samples = sequences(20)
    data = td.Batches(samples, pad, group_by_length=[len(values) for values, _ in samples])
    for part in td.split(data):
        assert list(part.group_by_length) == [len(values) for values, _ in part.dataset]


@pytest.mark.parametrize(
    ("samples", "by", "message"),
    [
        (NoisyStream(), True, "map-style"),
        (sequences(3), [1, 2], "each of the 3 samples"),
        (sequences(3), 8, "must be True"),
        ([{"audio": [0.0]}], True, r"keys \['audio'\]. Pass the key"),
        ([(1, 2)], True, "finds no length"),
    ],
)
def test_errors_name_the_remedy(samples, by, message):
    with pytest.raises(td.TreadleError, match=message):
        grouped(samples, by)
