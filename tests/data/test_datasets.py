import numpy as np
import pytest
import torch
from data.sources import Noisy, NoisyStream, opened, plain, whole
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, RandomSampler

from treadle.data import Batches, batch_length
from treadle.errors import DataError, SettingError


@pytest.mark.parametrize("sampled", [False, True])
def test_batches_do_not_depend_on_the_number_of_workers(sampled):
    def batches(workers):
        sampler = BatchSampler(RandomSampler(range(20), True), 6, False) if sampled else None
        data = Batches(Noisy(), workers=workers, batch_sampler=sampler)
        return plain(opened(data, batch_size="auto" if sampled else 6, shuffle=True).epoch(1))

    assert batches(0) == batches(2)


def test_start_jumps_and_each_batch_has_its_own_draws():
    dataset = Noisy()
    source = opened(dataset, batch_size=4)
    last = plain(source.epoch(0, start=4))
    assert dataset.loads == 4
    assert last == plain(source.epoch(0))[4:]
    draws = torch.cat([x for epoch in range(2) for x, _ in source.epoch(epoch)])
    assert draws.unique().numel() == draws.numel()


@given(st.integers(1, 14), st.integers(1, 5), st.booleans())
def test_datasets_and_streams_are_cut_as_arrays_are(rows, size, training):
    def targets(data):
        return plain(y for _, y in opened(data, batch_size=size, training=training).epoch(0))

    expected = targets((np.ones(rows), np.arange(rows)))
    assert targets(Noisy(rows)) == targets(NoisyStream(rows)) == expected


def test_a_stream_in_a_worker():
    source = opened(Batches(NoisyStream(9), workers=1), batch_size=4, training=True)
    assert [batch_length(batch) for batch in source.epoch(0)] == [4, 5]


def test_samples_keep_their_structure():
    sample = (np.arange(2.0).astype(">f8")[::-1], {"ids": [1, 2, 3], "text": "a"}), 0.5
    (array, fields), target = batch = whole(Batches([sample] * 2))
    assert plain([batch]) == [
        (([[1, 0]] * 2, {"ids": [[1, 2, 3]] * 2, "text": ["a", "a"]}), [0.5, 0.5])
    ]
    assert (array.dtype, fields["ids"].dtype) == (target.dtype, torch.int64)


def test_getitems_is_used():
    class Table(Noisy):
        def __getitems__(self, indices):
            return [index * 2 for index in indices]

    assert whole(Table(3)).tolist() == [0, 2, 4]


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_ragged_samples_need_a_collate_function(make):
    with pytest.raises(DataError, match=r"cannot be stacked.*collate="):
        whole(Batches([make(1), make(2)]))


def test_collate():
    data = Batches([torch.ones(1), torch.ones(2)], collate=pad_sequence)
    assert whole(data).tolist() == [[1, 1], [0, 1]]


def test_bad_options():
    with pytest.raises(SettingError, match="workers=-1"):
        Batches(Noisy(), workers=-1)
    with pytest.raises(SettingError, match="Drop batch_sampler"):
        Batches(NoisyStream(), batch_sampler=[[0]])
    with pytest.raises(DataError, match="needs a Dataset"):
        Batches(iter([]))
