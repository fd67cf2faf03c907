import copy
import itertools

import jobs
import pytest
import torch
import torch.nn.functional as F
import toys
from data.sources import Noisy, NoisyStream, opened, plain
from jobs import on_ranks  # noqa: F401
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle as td


def numbers(count, size=1):
    return DataLoader(TensorDataset(torch.arange(count)), size)


def firsts(batches):
    return [tuple(part[0][0].item() for part in batch) for batch in batches]


def pair(sizes=(2, 6), rows=(8, 24)):
    generator = torch.Generator().manual_seed(0)
    x, y, u = (torch.randn(n, 3, generator=generator) for n in (rows[0], *rows))
    labelled, unlabelled = TensorDataset(x, y), TensorDataset(u)
    return {"labelled": DataLoader(labelled, sizes[0]), "extra": DataLoader(unlabelled, sizes[1])}


def task(model, batch):
    (x, y), (u,) = batch["labelled"], batch["extra"]
    return F.mse_loss(model(x), y) + model(u).square().mean()


def trainer_of(**options):
    torch.manual_seed(0)
    options = {"task": task, "optimizer": "sgd", "lr": 0.1, "seed": 0, "compile": False} | options
    return td.Trainer(nn.Linear(3, 3), **options)


def plain_loop(data):
    model = trainer_of().model
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        for batches in zip(itertools.cycle(data["labelled"]), data["extra"]):
            optimizer.zero_grad()
            task(model, dict(zip(data, batches, strict=True))).backward()
            optimizer.step()
    return {key: value.numpy() for key, value in model.state_dict().items()}


def test_an_epoch_is_a_pass_over_the_longest():
    source = opened((numbers(2), numbers(5)), training=True)
    assert source.batches == 5
    assert firsts(source.epoch(0)) == [(0, 0), (1, 1), (0, 2), (1, 3), (0, 4)]
    unsized = opened((NoisyStream(12), NoisyStream(20)), batch_size=4, training=True)
    assert (unsized.batches, len(list(unsized.epoch(0)))) == (None, 5)


def test_an_iterator_continues_across_epochs():
    endless = ((torch.tensor([number]),) for number in itertools.count())
    source = opened((numbers(2), endless), training=True)
    assert firsts([*source.epoch(0), *source.epoch(1)]) == [(0, 0), (1, 1), (0, 2), (1, 3)]


def test_each_pass_and_each_member_has_its_own_order():
    short, long = TensorDataset(torch.arange(8)), TensorDataset(torch.arange(16))
    source = opened((short, short, long), batch_size=8, shuffle=True, training=True)
    orders = [part[0] for e in (0, 1) for batch in plain(source.epoch(e)) for part in batch[:2]]
    assert len(set(map(tuple, orders))) == 8
    assert all(sorted(order) == list(range(8)) for order in orders)


@pytest.mark.parametrize("taken", range(1, 7))
def test_a_new_source_continues_with_the_same_batches(taken):
    def make():
        shared = torch.Generator().manual_seed(0)
        loaders = [DataLoader(Noisy(rows), 2, True, generator=shared) for rows in (12, 3, 8)]
        members = *loaders, Noisy(7), NoisyStream(9), (torch.arange(5),)
        return opened(members, batch_size=3, shuffle=True, training=True)

    source, resumed = make(), make()
    list(source.epoch(0))
    batches = source.epoch(1)
    list(itertools.islice(batches, taken))
    resumed.load_state_dict(copy.deepcopy(source.state_dict()))
    assert plain(resumed.epoch(1, taken)) == plain(batches)
    assert plain(resumed.epoch(2)) == plain(source.epoch(2))


@pytest.mark.parametrize("compiled", [False, True])
def test_training_equals_a_plain_loop(compiled, quick_compiler):
    data = pair(rows=(5, 27))
    found = jobs.fitted(trainer_of(compile=compiled), data)["weights"]
    jobs.assert_close(found, plain_loop(data), 1e-6)


def test_accumulation_equals_the_large_batch():
    found = jobs.fitted(trainer_of(accumulate=2), pair((2, 6), (8, 48)))["weights"]
    jobs.assert_close(found, plain_loop(pair((4, 12), (8, 48))), 1e-6)


def test_accumulation_refuses_batches_out_of_proportion():
    with pytest.raises(td.DataError, match=r"\[1, 6\].*drop_last=True"):
        trainer_of(accumulate=2).fit(pair(rows=(7, 24)), progress=False)
    weighted = trainer_of(accumulate=2, task=lambda *both: td.Output(task(*both), weight=1))
    assert weighted.fit(pair(rows=(7, 24)), progress=False).step_count == 2


def test_a_stopped_run_resumes_bit_for_bit(tmp_path):
    def run(folder, stop=None):
        trainer = trainer_of(accumulate=2, run=td.Run(tmp_path / folder, resume=True))
        data = {key: loader.dataset for key, loader in pair(rows=(7, 23)).items()}
        options = {"epochs": 2, "batch_size": 2, "drop_last": True, "progress": False}
        for state in trainer.steps(data, **options):
            if state.step == stop:
                break
        return jobs.outcome(trainer)

    run("broken", stop=8)
    jobs.assert_close(run("broken"), run("whole"), 0)


def uneven(parallel, folder):
    trainer = trainer_of(parallel=parallel)
    return jobs.fitted(trainer, pair((4, 6), (7, 27)), pair((4, 6), (7, 9)))


def accumulated(parallel, folder):
    return jobs.fitted(trainer_of(parallel=parallel, accumulate=2), pair((3, 6), (9, 36)))


def grouped_and_dropped(parallel, folder):
    data = td.Batches(jobs.Samples(), group_by_length=list(range(23)))
    return jobs.fitted(jobs.make(parallel), data, batch_size=5, drop_last=True)


@pytest.mark.parametrize("job", [uneven, accumulated, grouped_and_dropped])
def test_two_ranks_give_the_answer_of_one(job, on_ranks, tmp_path):  # noqa: F811
    for found in on_ranks(job, 2, "ddp"):
        jobs.assert_close(found, job("ddp", tmp_path), 1e-5)


def test_find_lr_leaves_the_members_generators_alone():
    data, generator = pair(), torch.Generator().manual_seed(0)
    data["labelled"] = DataLoader(data["labelled"].dataset, 2, True, generator=generator)
    data["extra"], before = data["extra"].dataset, generator.get_state()
    trainer_of().find_lr(data, steps=20)
    assert torch.equal(generator.get_state(), before)


def test_a_validation_on_the_same_keys_is_the_mean_over_each_set():
    trainer, data = trainer_of(), pair()
    whole = {key: loader.dataset.tensors for key, loader in data.items()}
    assert "valid_loss" in trainer.debug_run(data, data)
    (row,) = trainer.fit(data, data, progress=False).rows
    assert row["valid_loss"] == pytest.approx(task(trainer.model, whole).item())


def test_errors_name_the_remedy():
    with pytest.raises(td.DataError, match=r"task=.*StackDataset"):
        td.Trainer(nn.Linear(3, 3), F.mse_loss).fit(pair())
    with pytest.raises(td.DataError, match="count them twice"):
        trainer_of().evaluate(pair(rows=(4, 24)))
    with pytest.raises(td.DataError, match="count them twice"):
        list(opened((NoisyStream(4), NoisyStream(8)), batch_size=2).once())
    with pytest.raises(td.DataError, match="several loaders"):
        trainer_of().predict(pair())
    with pytest.raises(td.SettingError, match="already batched"):
        trainer_of().fit(pair(), batch_size=4)
    with pytest.raises(td.DataError, match="not an array"):
        opened((Noisy(4), torch.zeros(4)))


def test_a_list_of_loaders_is_not_read_as_batches():
    loader = DataLoader(TensorDataset(*toys.classes()), 4)
    with pytest.raises(td.DataError, match="list of loaders"):
        toys.trainer().fit([loader, loader])
