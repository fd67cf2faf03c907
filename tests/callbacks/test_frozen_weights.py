import jobs
import pytest
import torch
from by_hand import assert_close, fit, trainer_for
from frozen_models import Rising, frozen_base, most_extra_values, sharded_job
from torch import nn

import treadle as td
from treadle.internals.copy_on_write import address

on_ranks = jobs.on_ranks
KEEPERS = [td.KeepBest, td.EarlyStopping]


@pytest.mark.parametrize("kind", [*KEEPERS, td.EMA, td.SMA, td.Lookahead])
def test_only_what_trains_is_copied(kind):
    model, data = frozen_base()
    before, trainable = address(model[0].weight), sum(p.numel() for p in model[2].parameters())
    assert trainable <= most_extra_values(kind(), model, data) <= trainable + 1  # And a count.
    assert address(model[0].weight) == before  # Nor did restoring make a copy.


CHANGES = {
    "unfrozen": lambda model: model.requires_grad_(True),
    "loaded": lambda model: model[0].load_state_dict(nn.Linear(64, 64).state_dict()),
    "written through data": lambda model: model[0].weight.data.mul_(2),
    "written through a view": lambda model: model[0].weight[3].zero_(),
    "written through NumPy": lambda model: model[0].weight.numpy().fill(0),
    "rebound": lambda model: setattr(model[0].weight, "data", torch.ones(64, 64)),
    "transposed": lambda model: setattr(model[0].weight, "data", model[0].weight.data.T),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KEEPERS)
def test_a_frozen_parameter_that_changes_after_the_best_is_restored(kind, change):
    model, data = frozen_base()
    rising = Rising(CHANGES[change])
    fit(trainer_for(model, callbacks=[kind(), rising]), data, data, epochs=3)
    assert_close(model, rising.best, 0)


def test_so_is_one_that_a_compiled_step_trains(quick_compiler):
    model, data = frozen_base()
    rising = Rising(CHANGES["unfrozen"])
    fit(trainer_for(model, callbacks=[td.KeepBest(), rising], compile=True), data, data, epochs=3)
    assert_close(model, rising.best, 0)


def test_so_is_one_that_an_older_array_overwrites():
    model, data = frozen_base()
    array = model[0].weight.numpy()
    rising = Rising(lambda model: array.fill(0))
    fit(trainer_for(model, callbacks=[td.KeepBest(), rising]), data, data, epochs=2)
    assert_close(model, rising.best, 0)


def test_without_a_lazy_copy_one_real_copy_lasts_while_it_is_equal():
    def on_best(trainer):
        copies.append(keep.state_dict()["copy"]["model"]["0.weight"])
        if len(copies) == 2:
            array[0, 0] = 5

    model, data = frozen_base()
    array, copies = model[0].weight.numpy(), []
    keep = td.KeepBest(mode="max", on_best=on_best)
    fit(trainer_for(model, callbacks=[keep, Rising()]), data, data, epochs=3)
    assert copies[0] is copies[1]
    assert [bool(copy[0, 0] == 5) for copy in copies] == [False, False, True]


def test_under_fsdp_each_rank_copies_only_its_trainable_shards(on_ranks):
    shard = 64 + 1  # One of the head's two rows, with its bias.
    for sizes, restored in on_ranks(sharded_job, 2, "fsdp"):
        assert all(shard <= size <= shard + 1 for size in sizes), sizes
        assert restored
