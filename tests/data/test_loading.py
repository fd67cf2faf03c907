import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from treadle.internals.loading import iterate_without_profiling


class Noisy(IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        return (torch.rand(2) for _ in range(5))


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("dataset", [list(torch.eye(5)), Noisy()])
def test_batches_and_draws_are_the_loaders_own(dataset, size):
    def epoch(iterate):
        torch.manual_seed(0)
        loader = DataLoader(dataset, size, shuffle=type(dataset) is list)
        return list(iterate(loader)), torch.rand(1)

    torch.testing.assert_close(epoch(iterate_without_profiling), epoch(iter), rtol=0, atol=0)


def test_a_wrong_length_still_warns():
    loader = DataLoader(Noisy())
    len(loader)
    with pytest.warns(UserWarning, match="Length of IterableDataset"):
        list(iterate_without_profiling(loader))


def test_a_profiler_still_sees_the_loading():
    with torch.autograd.profiler.profile() as profile:
        list(iterate_without_profiling(DataLoader([1, 2])))
    assert any("DataLoader" in event.name for event in profile.function_events)
