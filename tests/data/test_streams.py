import copy
import itertools
import random
from collections import UserDict

import numpy as np
import pandas as pd
import pytest
import torch
from data.sources import Noisy, NoisyStream, noise, opened, plain
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)
from torchdata.stateful_dataloader import StatefulDataLoader

import treadle as td
from treadle.data import Batches
from treadle.errors import DataError, TreadleWarning

pytestmark = pytest.mark.filterwarnings(
    "error::treadle.errors.TreadleWarning", "ignore:'set_vital' is deprecated"
)
ROWS = TensorDataset(torch.arange(20), torch.arange(20))


def generator():
    return torch.Generator().manual_seed(5)


def batch_sampler(own=None):
    return BatchSampler(RandomSampler(range(20), generator=own), 4, drop_last=False)


class Counting(NoisyStream):
    """Keeps its own position, and counts its passes."""

    position = passes = 0

    def __iter__(self):
        while self.position < self.rows:
            self.position += 1
            yield noise(), torch.tensor(self.position + 100 * self.passes)
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class CountingBatches:
    """The same, but not a Dataset."""

    rows, position, passes = 5, 0, 0
    __iter__ = Counting.__iter__
    state_dict = Counting.state_dict
    load_state_dict = Counting.load_state_dict


# Each gives five batches an epoch at a size of four.
FORMS = {
    "arrays": lambda: ROWS.tensors,
    "dataset": Noisy,
    "batch sampler": lambda: Batches(Noisy(), batch_sampler=batch_sampler()),
    "batch sampler's generator": lambda: Batches(Noisy(), batch_sampler=batch_sampler(generator())),
    "samples": NoisyStream,
    "loader": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "loader's generator": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=generator()),
    "loader with workers": lambda: DataLoader(
        Noisy(), 4, shuffle=True, num_workers=1, generator=generator()
    ),
    "loader of odd batches": lambda: DataLoader(Noisy(15), 3, shuffle=True),
    "loader over a stream": lambda: DataLoader(NoisyStream(), 4),
    "stateful": lambda: StatefulDataLoader(Noisy(), 4, shuffle=True),
    "stateful's generator": lambda: StatefulDataLoader(
        Noisy(), 4, shuffle=True, generator=generator()
    ),
    "stateful, weighted": lambda: StatefulDataLoader(
        Noisy(), 4, sampler=WeightedRandomSampler([1] * 20, 20)
    ),
    "stateful, batch sampler": lambda: StatefulDataLoader(Noisy(), batch_sampler=batch_sampler()),
    "stateful over a stream": lambda: StatefulDataLoader(Counting(), 4),
    "iterable with state": CountingBatches,
}
UNBATCHED = {"arrays", "dataset", "samples"}


def open_form(form):
    size = 4 if form in UNBATCHED else "auto"
    return opened(FORMS[form](), batch_size=size, shuffle=True, training=True, seed=3)


def check_resume(make, taken, epoch=1):
    """Save after `taken` batches (6 meets the end), and compare what follows in a new source."""
    source = make()
    for earlier in range(epoch):
        list(source.epoch(earlier))
    batches = source.epoch(epoch)
    start = len(list(itertools.islice(batches, taken)))
    state = copy.deepcopy(source.state_dict())
    rest, following = plain(batches), plain(source.epoch(epoch + 1))

    for finish in (True, False) if start == 5 else (True,):
        resumed = make()
        resumed.load_state_dict(copy.deepcopy(state))
        resumed.load_state_dict(resumed.state_dict())
        if finish:
            assert plain(resumed.epoch(epoch, start)) == rest
        assert plain(resumed.epoch(epoch + 1)) == following


@pytest.mark.parametrize("taken", [0, 2, 5, 6])
@pytest.mark.parametrize("form", FORMS)
def test_a_new_source_goes_on_with_the_same_batches(form, taken):
    check_resume(lambda: open_form(form), taken)


@pytest.mark.parametrize("form", FORMS)
def test_a_resume_from_before_the_first_epoch(form):
    check_resume(lambda: open_form(form), taken=0, epoch=0)


@pytest.mark.parametrize("start", [0, 2, 3])
@pytest.mark.parametrize("form", FORMS)
def test_a_closed_epoch_can_be_taken_up_again(form, start):
    source = open_form(form)
    initial = copy.deepcopy(source.state_dict())
    expected = plain(source.epoch(0)), plain(source.epoch(1))
    source = open_form(form)
    source.load_state_dict(initial)
    batches = source.epoch(0)
    assert plain(itertools.islice(batches, 3)) == expected[0][:3]
    batches.close()
    assert plain(source.epoch(0, start)) == expected[0][start:]
    assert plain(source.epoch(1)) == expected[1]


@pytest.mark.parametrize("form", FORMS)
def test_loading_neither_disturbs_nor_follows_the_callers_draws(form):
    def run(seed, load):
        torch.manual_seed(0)
        source = open_form(form)
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        source.fingerprint(), source.state_dict()
        steps = [
            (batch, (torch.rand(1).item(), np.random.rand(), random.random()))
            for batch in (source.epoch(0) if load else range(5))
        ]
        return plain(batch for batch, _ in steps), [draws for _, draws in steps]

    batches, draws = run(1, load=True)
    assert draws == run(1, load=False)[1]
    assert batches == run(2, load=True)[0]


def test_a_loader_with_a_generator_gives_what_a_plain_loop_gets():
    source, loader = (DataLoader(ROWS, 4, shuffle=True, generator=generator()) for _ in range(2))
    source = opened(source)
    for epoch in range(3):
        assert plain(source.epoch(epoch)) == plain(map(tuple, loader))


@pytest.mark.parametrize("subset", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        lambda _: {"drop_last": True},
        lambda generator: {"shuffle": True, "generator": generator},
        lambda generator: {"sampler": SubsetRandomSampler(torch.tensor([4, -1, 0, 2]), generator)},
        lambda generator: {"sampler": WeightedRandomSampler(range(7), 10, generator=generator)},
    ],
)
def test_a_loader_of_tensors_is_gathered_into_its_own_batches(subset, options, monkeypatch):
    data = TensorDataset(torch.randn(2, 3, 9).permute(2, 0, 1), torch.arange(9))
    data = Subset(data, [8, 1, -3, 3, 0, 5, 2]) if subset else data
    theirs, ours = (DataLoader(data, 3, **options(torch.Generator())) for _ in range(2))
    expected = [plain(map(tuple, theirs)) for _ in range(2)]
    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    source = opened(ours, training=True)
    assert [plain(source.epoch(epoch)) for epoch in range(2)] == expected
    assert next(source.epoch(2))[0].is_contiguous()


@pytest.mark.parametrize("keys", [[slice(0, 2), slice(3, 5)], [[0, 1], [4, 2]], [(0, 1), (2, 0)]])
def test_keys_that_are_no_row_numbers_are_left_to_the_loader(keys):
    data = TensorDataset(torch.arange(10).view(5, 2))

    def loaders():
        sampler = SubsetRandomSampler(keys, torch.Generator())
        return DataLoader(Subset(data, keys), 2), DataLoader(data, 2, sampler=sampler)

    for ours, theirs in zip(loaders(), loaders(), strict=True):
        assert plain(opened(ours).epoch(0)) == plain(map(tuple, theirs))


def test_gathering_takes_the_same_global_draws_as_the_loader():
    data = TensorDataset(torch.arange(20))
    gathered = DataLoader(data, 3, shuffle=True)
    stacked = DataLoader(data, 3, shuffle=True, collate_fn=lambda rows: default_collate(rows))
    assert plain(opened(gathered).epoch(1)) == plain(opened(stacked).epoch(1))


def test_tables_and_arrays_inside_a_batch_are_converted():
    frame, texts = pd.DataFrame({"a": [1.0, 2.0]}), np.array(["a", "b"])
    (batch,) = opened([({"frame": frame, "texts": texts}, pd.Series([0, 1]))]).epoch(0)
    assert batch[0].pop("texts") is texts
    torch.testing.assert_close(batch, ({"frame": torch.tensor([[1.0], [2.0]])}, torch.arange(2)))


def test_a_stateful_loader_does_not_replay():
    source = open_form("stateful")
    list(itertools.islice(source.epoch(0), 4))
    dataset = Noisy()
    resumed = opened(StatefulDataLoader(dataset, 4, shuffle=True))
    resumed.load_state_dict(source.state_dict())
    assert (len(list(resumed.epoch(0, 4))), dataset.loads) == (1, 4)


@pytest.mark.parametrize("taken", [2, 6])
@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
def test_persistent_workers_keep_the_order_and_warn_of_their_draws(loader, taken):
    def make():
        return opened(loader(ROWS, 4, shuffle=True, num_workers=1, persistent_workers=True))

    with pytest.warns(TreadleWarning, match="cannot be resumed exactly.*persistent_workers"):
        check_resume(make, taken)


def test_a_stateful_loader_with_workers_keeps_the_order_and_warns_of_their_draws():
    def make(dataset):
        return lambda: opened(StatefulDataLoader(dataset, 4, shuffle=True, num_workers=1))

    with pytest.warns(TreadleWarning, match="random draws in its workers"):
        check_resume(make(ROWS), 2)
    check_resume(make(Noisy()), 6)


def test_a_replay_that_differs_is_reported():
    class Drifting:
        counter = itertools.count()

        def __iter__(self):
            return (torch.tensor([next(self.counter)]) for _ in range(3))

    source, resumed = opened(Drifting()), opened(Drifting())
    next(source.epoch(0))
    resumed.load_state_dict(source.state_dict())
    with pytest.warns(TreadleWarning, match="batch 1 came out differently"):
        next(resumed.epoch(0, 1))
    with pytest.raises(DataError, match="ended before batch 4"):
        next(resumed.epoch(0, 4))


def test_a_generator_goes_on_across_epochs_and_is_resumed_by_skipping():
    def make():
        return opened(noise() for _ in range(9))

    expected = plain(make().epoch(0))
    source, resumed = make(), make()
    assert plain(itertools.islice(source.epoch(0), 3)) == expected[:3]
    assert plain(itertools.islice(source.epoch(1), 2)) == expected[3:5]
    resumed.load_state_dict(source.state_dict())
    assert plain(resumed.epoch(1, 2)) == plain(source.epoch(1, 2)) == expected[5:]


@pytest.mark.parametrize("second", [0, 1])
def test_a_spent_generator_is_an_error(second):
    source = opened(noise() for _ in range(2))
    assert (source.batches, len(list(source.epoch(0)))) == (None, 2)
    with pytest.raises(DataError, match=r"`train` gave no batches.*only once"):
        list(source.epoch(second))


def test_the_length_of_a_stream_is_not_trusted():
    class Wrong(NoisyStream):
        def __len__(self):
            return 3

    assert opened(DataLoader(Wrong(), 4)).batches is opened(Wrong()).batches is None


def test_an_evaluation_loader_that_drops_samples_warns():
    loader = DataLoader(Noisy(170), 64, drop_last=True)
    with pytest.warns(TreadleWarning, match="leaves out 42 of its 170 samples"):
        opened(loader, name="valid")
    assert opened(loader, training=True).samples == 128


def test_set_epoch_is_called():
    sampler = DistributedSampler(ROWS, num_replicas=1, rank=0)
    next(opened(DataLoader(ROWS, 4, sampler=sampler)).epoch(7))
    assert sampler.epoch == 7


def test_batches_are_converted_and_copied():
    own = torch.ones(2)
    packed = pack_sequence([torch.ones(2).double()])
    batch = [UserDict(x=np.ones(2)[::-1]), own, pd.DataFrame({"a": [1.0]}), packed, ["a"], None]
    fields, copied, frame, packed, *others = next(opened(iter([batch])).epoch(0))
    assert type(fields) is UserDict
    assert fields["x"].dtype == frame.dtype == packed.data.dtype == torch.float32
    assert copied.data_ptr() != own.data_ptr()
    assert others == [["a"], None]


def test_a_loaders_nested_inputs_are_tuples():
    batch = next(opened(DataLoader([((1, 2), 3)])).epoch(0))
    assert plain([batch]) == [(([1], [2]), [3])]


class Restarting:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        self.left = list(self.items)
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(0)


class RestartingStream(Restarting, torch.utils.data.IterableDataset):
    pass


def test_an_iterator_that_restarts_is_read_whole_in_each_epoch():
    x = torch.arange(6.0)
    for source in (
        opened(Restarting(x.split(2))),
        opened(RestartingStream(x), batch_size=2),
        opened(td.Batches(list(x), batch_sampler=Restarting([[0, 1], [2, 3], [4, 5]]))),
    ):
        for epoch, start in (0, 0), (1, 0), (2, 1):
            batches = itertools.islice(source.epoch(epoch, start), 9)
            assert torch.cat(list(batches)).tolist() == x[2 * start :].tolist()


def test_an_iterator_that_restarts_can_validate():
    batches = [(torch.ones(2, 1), torch.full((2, 1), value)) for value in (1.0, 5.0)]
    trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
    history = trainer.fit(Restarting(batches), Restarting(batches), epochs=2, progress=False)
    assert history.rows[-1]["step"] == 4
    assert history.rows[-1]["valid_loss"] == trainer.evaluate(batches)["loss"]


@pytest.mark.parametrize("kind", [tuple, list])
@pytest.mark.parametrize(
    "odd", [torch.ones(2, dtype=torch.float64), torch.ones(2, dtype=torch.int64), np.ones(2), 1.0]
)
def test_a_list_is_uniform_until_a_batch_differs(kind, odd):
    data = [kind([torch.ones(size), torch.ones(size)]) for size in (2, 3, 2, 2)]
    data[2] = kind([torch.ones(2), odd])
    source, uniform = opened(data), []
    for batch in source.epoch(0):
        uniform.append(source.is_uniform)
        assert type(batch) is tuple
        assert getattr(batch[1], "dtype", None) in (torch.float32, torch.int64, None)
        batch[0].zero_()
    assert uniform == [True, True, False, False]
    assert all(batch[0].all() for batch in data)


def test_every_batch_of_a_list_is_cast_and_a_loader_is_never_uniform():
    source = opened([(torch.ones(2, dtype=torch.float64),)] * 3)
    assert [x.dtype for (x,) in source.epoch(0)] == [torch.float32] * 3
    source = opened(DataLoader(ROWS, 5))
    assert not any(source.is_uniform for _ in source.epoch(0))


@pytest.mark.parametrize("loader", [DataLoader, lambda dataset: dataset])
def test_set_epoch_reaches_the_members_of_a_combined_dataset(loader):
    class Told(torch.utils.data.TensorDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

    members = [Told(torch.ones(2, 1), torch.ones(2, 1)) for _ in range(2)]
    trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
    trainer.fit(loader(members[0] + members[1]), epochs=3, progress=False)
    assert [each.epoch for each in members] == [2, 2]
