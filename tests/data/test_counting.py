"""The number of samples in a batch, for each way of making one."""

from types import SimpleNamespace

import pytest
import torch
from data.sources import opened
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset, default_collate

from treadle.data import Batches

SAMPLES = [(torch.ones(length, 6), torch.tensor(1.0)) for length in (9, 2, 7, 5, 8, 8, 8)]


class Sentences:
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def inputs(samples):
    return [x for x, _ in samples]


def labels(samples):
    return torch.stack([y for _, y in samples])


SELF_EVIDENT = {
    "ragged lists": lambda s: (inputs(s), labels(s)),
    "zipped": lambda s: tuple(zip(*s, strict=True)),
    "detection": lambda s: ([torch.ones(3, 2, 2) for _ in s], [{"boxes": x} for x in inputs(s)]),
    "object with len": Sentences,
    "packed": lambda s: (pack_sequence(inputs(s), enforce_sorted=False), labels(s)),
    "texts": lambda s: {"text": ["a b"] * len(s), "label": labels(s)},
}
AMBIGUOUS = {
    "nodes first": lambda s: {"nodes": torch.cat(inputs(s)), "label": labels(s)},
    "time first": lambda s: (pad_sequence(inputs(s)), labels(s)),
    "object without len": lambda s: SimpleNamespace(x=inputs(s)),
}
MISLEADING = {
    "time first throughout": lambda s: (pad_sequence(inputs(s)), pad_sequence(inputs(s))),
    "bare list": inputs,
}
COLLATES = SELF_EVIDENT | AMBIGUOUS | MISLEADING


def counts(data, **options):
    source = opened(data, window=2, **options)
    return [source.samples_in(batch) for batch in list(source.epoch(0))]


@pytest.mark.parametrize("collate", COLLATES.values(), ids=COLLATES)
def test_samples_are_counted_where_they_are_collated(collate):
    assert counts(Batches(SAMPLES, collate), batch_size=4) == [4, 3]
    assert counts(Batches(Streamed(), collate), batch_size=4) == [4, 3]
    assert counts(DataLoader(Streamed(), 4, collate_fn=collate)) == [4, 3]
    loader = DataLoader(SAMPLES, batch_sampler=[[0, 1], [2, 3, 4, 5, 6]], collate_fn=collate)
    assert counts(loader) == [2, 5]
    assert loader.collate_fn is collate


@pytest.mark.parametrize("name", SELF_EVIDENT | AMBIGUOUS)
def test_a_ready_batch_is_counted_only_if_its_parts_agree(name):
    batches = iter([COLLATES[name](SAMPLES[:4]), COLLATES[name](SAMPLES[2:])])
    assert counts(batches) == ([4, 5] if name in SELF_EVIDENT else [None, None])


def test_a_collate_may_drop_or_add_samples():
    rows = [(torch.ones(6), float(number)) for number in range(8)]
    dropping = DataLoader(rows, 4, collate_fn=lambda s: default_collate([r for r in s if r[1]]))
    assert counts(dropping) == [3, 4]
    assert counts(DataLoader(rows, 4, collate_fn=lambda s: default_collate(s + s))) == [8, 8]


def test_counts_come_back_from_workers():
    collate = AMBIGUOUS["nodes first"]
    loader = DataLoader(SAMPLES, 4, collate_fn=collate, num_workers=1, persistent_workers=True)
    assert counts(loader) == counts(loader) == [len(batch["label"]) for batch in loader] == [4, 3]


def test_graphs_are_counted_and_their_attributes_are_not():
    geometric = pytest.importorskip("torch_geometric")
    graphs = [geometric.data.Data(x=x, y=y) for x, y in SAMPLES]
    loader = geometric.loader.DataLoader(graphs, 4)
    assert counts(loader) == counts(iter(list(loader))) == [4, 3]
    assert counts(iter(graphs[:1])) == [None]
