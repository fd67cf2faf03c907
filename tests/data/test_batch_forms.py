"""Batches that user code makes train and predict as in a plain loop."""

import copy
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from data.sources import Noisy, opened, plain
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import treadle as td
from treadle.data.convert import convert_batch
from treadle.data.source import Settings

X, Y = toys.classes(12)
ROWS = list(zip(X, Y, strict=True))
# With three samples a batch, the first one's three rows could be taken for the samples.
RAGGED = [(X[:length], Y[length]) for length in (3, 3, 3, 9, 1, 4, 2, 2)]


def pooled(net, sequences):
    return torch.stack([net(sequence).mean(0) for sequence in sequences])


def trained_plainly(model, epochs, loss=lambda model, b: F.cross_entropy(model(b[0]), b[1])):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in itertools.chain.from_iterable(epochs):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return toys.weights(model)


def trained(model, data, loss=F.cross_entropy, accumulate=1, **options):
    trainer = toys.trainer(model, loss, optimizer=torch.optim.SGD, lr=0.1, accumulate=accumulate)
    toys.fit(trainer, data, **options)
    return toys.weights(model)


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


def listed(samples):
    return [x for x, _ in samples], torch.stack([y for _, y in samples])


def zipped(samples):
    sequences, labels = zip(*samples, strict=True)
    return sequences, torch.stack(labels)


@pytest.mark.parametrize("collate", [listed, zipped, lambda samples: list(listed(samples))])
def test_ragged_samples_reach_the_model_as_one_input(collate):
    model, loader = toys.Wrapped(pooled), DataLoader(RAGGED, 3, collate_fn=collate)
    expected = trained_plainly(model, [DataLoader(RAGGED, 6, collate_fn=collate)])
    close(trained(model, loader, accumulate=2), expected)
    wanted = model(listed(RAGGED)[0]).detach()
    np.testing.assert_allclose(toys.trainer(model).predict(loader), wanted, atol=1e-6)


def test_a_batch_may_be_the_list_of_its_samples():
    model, sequences = toys.Wrapped(pooled), listed(RAGGED)[0]
    found = toys.trainer(model).predict(td.Batches(sequences, list), batch_size=3)
    np.testing.assert_allclose(found, model(sequences).detach(), atol=1e-6)


@pytest.mark.parametrize("ready", [list, lambda loader: loader])
def test_several_inputs_stay_separate_when_there_are_as_many_as_samples(ready):
    samples = [((x[:2], x[2:]), y) for x, y in ROWS]
    loader = DataLoader(samples, 2, collate_fn=lambda some: default_collate(some))
    model = toys.Wrapped(lambda net, a, b: net(torch.cat([a, b], 1)))
    expected = trained_plainly(model.net, [DataLoader(ROWS, 2)])
    close(trained(model, ready(loader)), expected)


@pytest.mark.parametrize("per_graph", [True, False])
def test_graphs_are_predicted_by_graph_or_by_node(per_graph):
    geometric = pytest.importorskip("torch_geometric")
    graphs = [geometric.data.Data(x=x) for x, _ in RAGGED[2:]]
    pool = geometric.nn.global_add_pool if per_graph else lambda rows, _: rows
    model = toys.Wrapped(lambda net, batch: pool(net(batch.x), batch.batch))
    found = toys.trainer(model).predict(geometric.loader.DataLoader(graphs, 3))
    wanted = model(geometric.data.Batch.from_data_list(graphs)).detach()
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_batch_object_goes_to_the_device_by_its_own_method():
    class Graphs(SimpleNamespace):
        def to(self, device):
            return Graphs(x=self.x.to(device))

    settings = Settings("train", None, False, True, 0, torch.device("meta"), torch.float32)
    assert convert_batch(({"g": Graphs(x=X)}, Y), settings)[0]["g"].x.is_meta


def test_gradients_flow_into_whatever_made_a_batch():
    model, before = toys.mlp(), torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([*model.parameters(), before], lr=0.1)
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(X * before), Y), before)
    toys.fit(toys.trainer(model, optimizer=optimizer), ((X * before, Y) for _ in range(1)))
    close(before.detach(), 1 - 0.1 * gradient)


def dropping(samples):
    samples = [each for each in samples if each is not None]
    return default_collate(samples) if samples else None


@pytest.mark.parametrize("missing", [{0, 1}, {2, 4, 5, 6, 7}, {10, 11}])
@pytest.mark.parametrize("own", [False, True])
def test_a_batch_that_is_none_is_skipped(missing, own):
    rows = [None if number in missing else row for number, row in enumerate(ROWS)]
    loader, model = DataLoader(rows, 2, collate_fn=dropping), toys.mlp()
    real = [batch for batch in loader if batch is not None]
    windows = [
        map(torch.cat, zip(*real[at : at + 2], strict=True)) for at in range(0, len(real), 2)
    ]
    expected = trained_plainly(model, [list(map(tuple, windows))] * 2)
    data = td.Batches(rows, dropping) if own else loader
    size = {"batch_size": 2} if own else {}
    close(trained(model, data, accumulate=2, epochs=2, shuffle=False, **size), expected)
    assert len(toys.trainer(model).predict(data, **size)) == len(ROWS) - len(missing)


class Gaps(Noisy):
    def __getitem__(self, index):
        return None if index // 2 in (0, 3, 4, 9) else super().__getitem__(index)


@pytest.mark.parametrize("taken", [1, 2, 3, 6, 7])
@pytest.mark.parametrize(
    "make",
    [
        lambda: opened(td.Batches(Gaps(), dropping), batch_size=2, training=True),
        lambda: opened(DataLoader(Gaps(), 2, collate_fn=dropping), training=True),
        lambda: opened(iter(DataLoader(Gaps(), 2, collate_fn=dropping)), training=True),
    ],
)
def test_a_resume_goes_on_after_skipped_batches(make, taken):
    source, resumed = make(), make()
    batches = source.epoch(0)
    start = len(list(itertools.islice(batches, taken)))
    resumed.load_state_dict(copy.deepcopy(source.state_dict()))
    assert plain(resumed.epoch(0, start)) == plain(batches)


def test_none_that_cannot_be_skipped_is_named():
    with pytest.raises(td.DataError, match="Every batch of `train` is None"):
        toys.fit(toys.trainer(), DataLoader(ROWS, 4, collate_fn=lambda samples: None))
    with pytest.raises(td.DataError, match=r"some are None.*collate="):
        toys.fit(toys.trainer(), td.Batches([*ROWS, None]))


class Picks:
    def __init__(self, keys):
        self.keys = keys

    def __iter__(self):
        return iter(self.keys)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize(
    "make",
    [
        lambda order: DataLoader(ROWS, 2, sampler=order([0, 1, 3, 2])),
        lambda order: DataLoader(ROWS, batch_sampler=order([[2, 3], [0, 1]])),
        lambda order: DataLoader(TensorDataset(X, Y), None, sampler=order([[2, 3], [0, 1]])),
        lambda order: StatefulDataLoader(ROWS, batch_sampler=order([[2, 3], [0, 1]])),
        lambda order: td.Batches(ROWS, batch_sampler=order([[0, 2], [1, 3]])),
    ],
)
def test_results_for_each_sample_need_the_datasets_order_or_a_listed_one(make):
    trainer = toys.trainer()
    with pytest.raises(td.DataError, match=r"order.*which prediction is whose"):
        trainer.predict(make(Picks))
    with pytest.raises(td.DataError, match=r"order.*which loss is whose"):
        trainer.evaluate(make(Picks), per_sample=True)
    paired = trainer.predict(make(Picks), with_targets=True)[0]
    np.testing.assert_array_equal(trainer.predict(make(list)), paired)


def test_any_sampler_that_keeps_the_order_is_fine():
    trainer = toys.trainer()
    found = trainer.predict(DataLoader(ROWS, 2, sampler=Picks([1, 4, 4, 7])))
    np.testing.assert_allclose(found, trainer.model(X[[1, 4, 4, 7]]).detach(), atol=1e-6)


class Curriculum(Dataset):
    """Has four more samples in each epoch, all scaled by the epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4 + 4 * self.epoch

    def __getitem__(self, index):
        return X[index] * (1 + self.epoch), Y[index]


def curriculum(epochs):
    return [toys.batches((X[: 4 + 4 * e] * (1 + e), Y[: 4 + 4 * e]), 2) for e in range(epochs)]


@pytest.mark.parametrize(
    "make",
    [
        lambda data: (data, {"batch_size": 2}),
        lambda data: (DataLoader(data, 2), {}),
        lambda data: (DataLoader(data, 2, num_workers=1, persistent_workers=True), {}),
    ],
)
def test_set_epoch_changes_a_dataset_and_validation_does_not_undo_that(make):
    model, dataset = toys.mlp(), Curriculum()
    expected, (data, size) = trained_plainly(model, curriculum(3)), make(dataset)
    valid = Subset(dataset, [0, 1])
    found = trained(model, data, valid=valid, valid_every=3, epochs=3, shuffle=False, **size)
    close(found, expected)


def test_a_fit_by_steps_ends_on_time_in_a_longer_epoch():
    trainer = toys.trainer()
    toys.fit(trainer, DataLoader(Curriculum(), 2), steps=4)
    assert trainer.state.step == 4


def test_a_subset_may_get_other_rows_between_epochs():
    model, pool = toys.mlp(), Subset(TensorDataset(X, Y), [0, 1, 2, 3])
    expected = trained_plainly(model, [toys.batches((X[:n], Y[:n]), 2) for n in (4, 6)])
    grow = toys.callback(after_epoch=lambda _: pool.indices.extend([4, 5]))
    close(trained(model, pool, epochs=2, batch_size=2, shuffle=False, callbacks=grow), expected)


def test_persistent_workers_give_the_batches_of_a_plain_loop():
    def loader():
        own = torch.Generator().manual_seed(0)
        return DataLoader(ROWS, 4, True, num_workers=1, persistent_workers=True, generator=own)

    source, theirs = opened(loader(), training=True), loader()
    for epoch in range(2):
        assert plain(source.epoch(epoch)) == plain(map(tuple, theirs))


def test_a_last_batch_of_one_under_batch_norm_is_explained():
    trainer = toys.trainer(toys.mlp(3, nn.BatchNorm1d(8)))
    with pytest.raises(td.ModelError, match=r"A batch, .*drop_last=True"):
        toys.fit(trainer, DataLoader(ROWS, 11))


def test_a_schedule_spans_epochs_of_changing_length_and_resumes(tmp_path):
    def rates(run=None, **options):
        trainer = toys.trainer(lr=1.0, run=run)
        toys.fit(trainer, DataLoader(Curriculum(), 2), epochs=3, schedule=td.Linear(), **options)
        return trainer.history.steps["lr"].tolist()

    # Each epoch goes from the first to the last value that it has in six updates of two an epoch.
    places = np.concatenate([np.linspace(2 * e, 2 * e + 1, 2 + 2 * e) for e in range(3)])
    with pytest.warns(td.TreadleWarning, match="sized for epochs of 2 updates"):
        assert rates() == pytest.approx(1 - places / 6)

    def crash(trainer):
        if trainer.state.step == 9:
            raise KeyError

    with pytest.raises(KeyError), pytest.warns(td.TreadleWarning):
        rates(td.Run(tmp_path, save_every=1), callbacks=toys.callback(after_step=crash))
    resumed = rates(td.Run(tmp_path, save_every=1, resume=True))
    assert resumed == pytest.approx(1 - places / 6)


@pytest.mark.parametrize("ready", [list, lambda loader: loader])
def test_a_detector_gets_its_images_as_a_list_and_answers_each(ready):
    # Every size is three: the batch, the channels and the boxes.
    samples = [(torch.randn(3, 2, 4), {"labels": Y[: 1 + number]}) for number in range(6)]
    model = toys.Wrapped(lambda net, images: [{"boxes": net(image).sum(1)} for image in images])
    loader = ready(DataLoader(samples, 3, collate_fn=lambda some: tuple(zip(*some, strict=True))))
    found, targets = toys.trainer(model).predict(loader, with_targets=True)
    assert len(found) == len(targets) == 6
    for (image, target), result, given in zip(samples, found, targets, strict=True):
        np.testing.assert_allclose(result["boxes"], model.net(image).sum(1).detach(), atol=1e-6)
        np.testing.assert_array_equal(given["labels"], target["labels"])


def test_a_loader_of_bare_texts_gives_the_model_all_of_them():
    model = toys.Wrapped(lambda _, texts: torch.tensor([len(text) for text in texts]))
    assert toys.trainer(model).predict(DataLoader(["a", "bcd", "ef"], 2)).tolist() == [1, 3, 2]


@pytest.mark.parametrize("nothing", [(None, None), {}, []])
def test_a_collate_may_spell_nothing_in_other_ways(nothing):
    loader = DataLoader(range(3), collate_fn=lambda keys: nothing if keys[0] == 1 else (X, Y))
    assert len(toys.fit(toys.trainer(), loader).steps) == 2


def test_an_endless_stream_of_none_is_refused():
    with pytest.raises(td.DataError, match="is None"):
        toys.fit(toys.trainer(), itertools.repeat(None), steps=1)
