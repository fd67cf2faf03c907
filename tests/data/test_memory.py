import json
import tracemalloc
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from data.sources import opened, plain, whole
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset

from treadle.errors import DataError

Pair = namedtuple("Pair", "left right")


@given(st.integers(1, 60), st.integers(1, 20), st.sampled_from([1, 2000]), st.booleans(), st.data())
def test_an_epoch_holds_each_row_once_and_start_jumps(rows, size, width, training, draw):
    x = torch.arange(rows)[:, None].expand(rows, width)
    source = opened((x, np.arange(rows)), batch_size=size, shuffle=True, training=training)
    batches = list(source.epoch(3))
    assert len(batches) == source.batches
    assert all(torch.equal(x[:, -1], y) and x.is_contiguous() for x, y in batches)
    assert sorted(torch.cat([y for _, y in batches]).tolist()) == list(range(rows))
    start = draw.draw(st.integers(0, len(batches)))
    assert plain(y for _, y in source.epoch(3, start)) == plain(y for _, y in batches[start:])


@pytest.mark.parametrize(
    ("rows", "size", "training", "expected"),
    [(9, 4, True, [4, 5]), (9, 4, False, [4, 4, 1]), (2, 1, True, [1, 1]), (1, 4, True, [1])],
)
def test_a_lone_last_training_sample_joins_the_batch_before(rows, size, training, expected):
    source = opened(torch.zeros(rows), batch_size=size, training=training)
    assert [len(batch) for batch in source.epoch(0)] == expected


def test_order_depends_on_seed_and_epoch_alone():
    def order(seed, epoch):
        return plain(opened(np.arange(30), shuffle=True, seed=seed).epoch(epoch))

    before = torch.get_rng_state()
    assert order(0, 0) == order(0, 0) != order(0, 1) != order(1, 0)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    "build",
    [
        lambda a: a,
        lambda a: (a,),
        lambda a: ((a, a), a),
        lambda a: ({"p": a, "q": a}, (a, a)),
        lambda a: {"p": a},
        lambda a: (Pair(a, a), a),
    ],
)
def test_batches_have_the_structure_of_the_data(build):
    batches = plain(opened(build(np.arange(3)), batch_size=2).epoch(0))
    assert repr(batches) == repr([build([0, 1]), build([2])])


@pytest.mark.parametrize("make", [torch.ones, np.ones, lambda shape: pd.DataFrame(np.ones(shape))])
def test_batches_can_be_changed_in_place(make):
    x = make((8, 2))
    weight = torch.ones(2, requires_grad=True)
    losses = [(batch.mul_(2) * weight).sum() for batch in opened(x, batch_size=4).epoch(0)]
    sum(losses).backward()
    assert (x == 1).all().all()


@pytest.mark.parametrize("form", ["c", "fortran", "reversed", "frame", "mixed"])
def test_the_set_is_not_copied(form):
    array = np.ones((100_000, 20))
    x = {
        "c": lambda: array,
        "fortran": lambda: np.asfortranarray(array),
        "reversed": lambda: array[::-1],
        "frame": lambda: pd.DataFrame(array),
        "mixed": lambda: pd.DataFrame(array).assign(count=1),
    }[form]()
    tracemalloc.start()
    next(opened(x, shuffle=True).epoch(0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 8


def test_a_tensor_dataset_and_its_subsets_are_in_memory():
    dataset = Subset(
        Subset(TensorDataset(torch.arange(6), torch.arange(6) * 2), [5, 3, -2]), [2, 0]
    )
    assert opened(dataset).in_memory
    assert plain([whole(dataset)]) == [([4, 5], [8, 10])]


def test_chunks_leave_out_wide_inputs():
    source = opened(((np.ones((5, 100)), np.ones((5, 2))), np.ones((5, 100))))
    (((wide, narrow), target),) = source.chunks()
    assert (wide, narrow.shape, target.shape) == (None, (5, 2), (5, 100))
    assert next(source.chunks(light=False))[0][0].shape == (5, 100)


def test_the_fingerprint_names_what_differs():
    x, y = torch.randn(50, 3).bfloat16(), np.arange(50)
    before = json.loads(json.dumps(opened((x, y)).fingerprint()))
    assert before == opened((x.clone(), y)).fingerprint()
    x[17, 1] += 1
    after = opened((x, y), batch_size=5).fingerprint()
    assert [key for key in before if before[key] != after[key]] == [
        "batch size",
        "content of train[0]",
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((np.ones((5, 2)), np.ones(4)), r"`train\[0\]` has 5, `train\[1\]` has 4"),
        ((np.ones((0, 2)), []), "`train` is empty"),
        ((), "`train` is an empty tuple"),
        ((np.ones(3), None), r"`train\[1\]` is None"),
        ({"x": torch.tensor(1.0)}, r"`train\['x'\]` is tensor\(1.\)"),
        (([np.ones(2), np.ones(2)], [0, 1]), "could be samples or separate inputs"),
        (([[1], [1, 2]], [0, 1]), "differ in length"),
    ],
)
def test_bad_arrays_are_named(data, message):
    with pytest.raises(DataError, match=message):
        opened(data)


@pytest.mark.parametrize("kind", [torch.zeros, np.zeros])
def test_a_copy_on_the_device_follows_changes_between_epochs(kind, monkeypatch):
    monkeypatch.setattr("treadle.data.transfers.fits_on", lambda device, size: True)
    labels = kind(4)
    source = opened(labels, training=True)
    list(source.epoch(0))
    labels[1] = 7
    assert next(source.epoch(1)).tolist() == [0, 7, 0, 0]
