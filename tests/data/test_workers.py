"""A stream that is read in workers gives each sample once."""

import random

import pytest
from data.sources import opened
from torch.utils.data import IterableDataset, get_worker_info

import treadle as td


class Shuffled(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(10), 10))


class Shared(IterableDataset):
    rows = 10

    def __iter__(self):
        info = get_worker_info()
        yield from range(info.id, info.dataset.rows, info.num_workers)


class Broken(IterableDataset):
    def __iter__(self):
        raise OSError("no such shard")


def samples(stream):
    source = opened(td.Batches(stream, workers=2), batch_size=2)
    return [sample for batch in source.epoch(0) for sample in batch.tolist()]


def test_a_stream_that_does_not_shard_itself_is_read_once():
    with pytest.warns(td.TreadleWarning, match="does not ask which worker"):
        assert sorted(samples(Shuffled())) == list(range(10))


def test_a_stream_that_shards_itself_is_read_by_all_workers():
    assert samples(Shared()) == [0, 2, 1, 3, 4, 6, 5, 7, 8, 9]


def test_an_error_in_the_first_worker_is_raised():
    with pytest.raises(OSError, match="no such shard"):
        samples(Broken())


@pytest.mark.parametrize(("taken", "left"), [(3, 2), (8, 0)])
@pytest.mark.filterwarnings("ignore:.*does not ask which worker")
def test_a_run_that_duplicated_samples_resumes_without_them(taken, left):
    source = opened(td.Batches(Shuffled(), workers=2), batch_size=2)
    state = source.state_dict() | {"epoch": 0, "taken": taken}
    del state["read_once"]
    with pytest.warns(td.TreadleWarning, match="began under treadle 0.1.0"):
        source.load_state_dict(state)
    assert len(list(source.epoch(0, taken))) == left
    assert sorted(sample for batch in source.epoch(1) for sample in batch) == list(range(10))
