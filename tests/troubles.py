"""Jobs for many ranks that check themselves: resumes, refusals, signals and failures."""

import contextlib
import io
import logging
import os
import re
import signal
import time
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import Samples, batches, fitted, make, network, outcome, place, rows, weights
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

import treadle as td
from treadle.compile import regions
from treadle.compile.internals import compiler
from treadle.distributed import process_group
from treadle.engine import timing
from treadle.internals import eager_calls

JOBS = {}


def job(function):
    JOBS[function.__name__] = function
    return function


def assert_same(found, wanted):
    np.testing.assert_equal(found, wanted)


class At(td.Callback):
    """Calls `action(trainer)` after a step, in the last process alone."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_step(self, trainer):
        if trainer.state.step == self.step and trainer.rank == trainer.processes - 1:
            self.action(trainer)


def terminate(trainer):
    os.kill(os.getpid(), signal.SIGTERM)


def long_fit(parallel, folder, data, *callbacks, noisy=True, **options):
    model = network(nn.BatchNorm1d(7), nn.Dropout(0.3)) if noisy else network()
    extras = [td.EMA(0.9), td.KeepBest(), *callbacks, *[td.Mixup()] * noisy]
    run = td.Run(folder, resume=True)
    trainer = make(parallel, model, run=run, callbacks=extras, **options)
    size = 6 if isinstance(data, tuple | Samples) else "auto"
    return fitted(trainer, data, rows(7, 2), epochs=3, batch_size=size, train_metrics=True)


def interrupted(parallel, folder, data, step=6, **options):
    with pytest.raises(SystemExit) as ending:
        long_fit(parallel, folder, data, At(step, terminate), **options)
    assert ending.value.code == 143
    dist.barrier() if dist.is_initialized() else None
    assert td.Run.open(folder).checkpoint().info["step"] == step


@job
def a_signal_to_one_saves_and_the_resume_is_bit_for_bit(parallel, folder):
    rank, size = place()
    sampler = DistributedSampler(Samples(24), size, rank)
    forms = {
        "arrays": (rows(), {}),
        "compiled": (rows(), {"compile": True}),
        "dataset": (Samples(), {}),
        "loader": (DataLoader(Samples(), 6, shuffle=True), {}),
        "sampler": (DataLoader(Samples(24), 3, sampler=sampler), {}),
        "uneven": (batches(24 - 18 * rank, 6), {}),
    }
    for name, (data, options) in forms.items():
        wanted = long_fit(parallel, folder / f"{name}-unbroken", data, **options)
        interrupted(parallel, folder / name, data, **options)
        assert_same(long_fit(parallel, folder / name, data, **options), wanted)
    return wanted


class Carrying(nn.Module):
    carried = 0

    def forward(self, x):
        before, self.carried = self.carried, x.detach().mean(0)
        return x + before


@job
def each_process_gets_its_own_attributes_back(parallel, folder):
    def train(name, *callbacks):
        run = td.Run(folder / name, resume=True)
        trainer = make(parallel, network(Carrying()), run=run, callbacks=callbacks)
        with warnings.catch_warnings(action="error", category=td.TreadleWarning):
            return fitted(trainer, rows(24), epochs=2, batch_size=6)

    with pytest.raises(SystemExit):
        train("resumed", At(3, terminate))
    dist.barrier()
    assert_same(found := train("resumed"), train("unbroken"))
    return found


def a_run_of_one_process_goes_on_in_many(parallel, folder):
    return long_fit(parallel, folder, rows(), noisy=False)


def a_run_of_many_is_left_for_one(parallel, folder):
    interrupted(parallel, folder, rows(), noisy=False)


@job
def an_error_in_one_releases_the_others(parallel, folder):
    def fail(trainer):
        raise KeyError("its own")

    trainer = make(parallel, run=folder, callbacks=[At(2, fail)])
    with pytest.raises(KeyError if trainer.rank else td.ParallelError):
        fitted(trainer, rows(), batch_size=6)
    assert trainer.state.step == 2
    return fitted(trainer, rows(), batch_size=6)  # They find each other again.


@job
def the_clock_of_one_decides_for_all(parallel, folder):
    slow = At(2, lambda trainer: (time.sleep(0.3), trainer.checkpoint("asked")))
    limit = td.TimeLimit(1.0 if place()[0] else 1000)
    trainer = make(parallel, run=td.Run(folder, save_every="0.01 s"), callbacks=[slow, limit])
    found = fitted(trainer, rows(), epochs=None, steps=10**6, batch_size=6)
    assert "time limit" in trainer.state.stop_reason
    assert td.Run.open(folder).checkpoint("asked").info["step"] in (1, 2)
    return found


@job
def one_process_prints_and_writes(parallel, folder):
    from treadle.checkpoint import files

    written, write = [], files.write_document
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as out:
        patch.setattr(files, "write_document", lambda *a: (written.append(a), write(*a)))
        trainer = make(parallel, run=folder)
        trainer.fit(rows(), rows(5), epochs=2)
        trainer.save(folder / "by-hand")
        trainer.evaluate(rows(), stage="test")
    assert bool(written) == bool(out.getvalue()) == (trainer.rank == 0)
    plain = network()
    td.load_weights(plain, folder)
    assert_same({key: value.numpy() for key, value in plain.state_dict().items()}, weights(trainer))


@job
def draws_differ_while_weights_and_seeds_start_alike(parallel, folder):
    class Noisy(Samples):
        def __getitem__(self, index):
            return torch.rand(4), 0

    draws = []
    model = network(nn.Dropout(0.5))
    torch.manual_seed(place()[0])
    nn.init.normal_(model[0].weight)
    model.register_forward_pre_hook(
        lambda _, x: draws.append((x[0][0, 0].item(), torch.rand(()).item()))
    )
    trainer = make(parallel, model, seed=None)
    found = fitted(trainer, Noisy(), batch_size=6, epochs=1)
    everyone = [None] * trainer.processes
    dist.all_gather_object(everyone, draws)
    assert len(np.unique(everyone)) == np.size(everyone)
    return found, trainer.seed


@job
def a_frozen_batch_norm_keeps_its_bits(parallel, folder):
    trainer = make(parallel, network(nn.BatchNorm1d(7)))
    fitted(trainer, rows(), batch_size=5)  # A shard of the last batch would have one row.
    before = weights(trainer)
    trainer.linear_probe(rows(), head="3", epochs=2, batch_size=5, progress=False)
    assert_same(
        *([each[key] for key in before if key < "3"] for each in (before, weights(trainer)))
    )
    assert "features not reused" in trainer.explain()
    return outcome(trainer)


@job
def what_cannot_work_is_refused(parallel, folder):
    rank = place()[0]
    trainer = make(parallel)
    with pytest.raises(td.DataError, match=r"not the same on every rank.*td.Sharded\(train\)"):
        trainer.fit(rows(seed=rank))
    part, _ = random_split(Samples(), [20, 3], torch.Generator().manual_seed(rank))
    with pytest.raises(td.DataError, match="not the same on every rank"):
        trainer.fit(DataLoader(part, 4))
    with pytest.raises(td.SettingError, match="lazy layers"):
        make(parallel, nn.LazyLinear(3))
    with pytest.raises(td.SettingError, match="different models"):
        make(parallel, nn.Linear(4, 3 + rank))
    assert make(False).processes == 1
    tokens = torch.arange(8), torch.zeros(8).long()
    with pytest.raises(td.ModelError, match="weight differs between the ranks"):
        make(parallel, nn.Embedding(8, 3, max_norm=0.1)).fit(tokens)


class Chosen(Dataset):
    """A user's own, with augmentation."""

    def __init__(self, x, y, generator=None):
        self.x, self.y, self.generator = x, y, generator

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + (self.generator or np.random).random(), self.y[index]


@job
def no_form_of_an_unseeded_split_trains(parallel, folder):
    rank, size = place()
    x, y = rows(3000)
    drawn = torch.randperm(3000, generator=torch.Generator().manual_seed(rank))[:2400]

    def batched(own):
        return list(zip(x[own].split(100), y[own].split(100), strict=True))

    part, own = Chosen(x[drawn], y[drawn]), drawn[rank::size]
    for data in (
        DataLoader(part, 100),
        DataLoader(part, 100, sampler=DistributedSampler(part)),
        DataLoader(Chosen(x[own], y[own]), 100),
        Chosen(x[drawn], y[drawn], np.random.default_rng()),
        DataLoader(Samples(3000), 100, sampler=drawn.tolist()),
        batched(drawn),
    ):
        with pytest.raises(td.DataError, match="not the same on every rank"):
            make(parallel).fit(data, progress=False)
    everything = torch.randperm(600, generator=torch.Generator().manual_seed(rank)).tolist()
    kept = (
        batched(torch.arange(rank, 1200, size)),
        td.Sharded(batched(drawn[:600])),
        DataLoader(TensorDataset(x[:600], y[:600]), 100, sampler=everything),
    )
    return [fitted(make(parallel), each) for each in kept]


@job
def a_loader_over_an_unseeded_split_is_told_from_shards(parallel, folder):
    rank, size = place()
    x, y = rows(40)

    def loaders(own):
        yield DataLoader(TensorDataset(x[own], y[own]), 8)
        yield DataLoader(Samples(40), 8, sampler=SubsetRandomSampler(own.tolist()))
        yield DataLoader(Chosen(x[own], y[own]), 8, shuffle=True)
        yield DataLoader(Chosen(x[own], y[own], np.random.default_rng(rank)), 8)

    for loader in loaders(torch.randperm(40, generator=torch.Generator().manual_seed(rank))[:32]):
        with pytest.raises(td.DataError, match="not the same on every rank"):
            make(parallel).fit(loader)
    found = [fitted(make(parallel), each) for each in loaders(torch.arange(rank, 40, size))]
    found += [fitted(make(parallel), each) for each in loaders(torch.arange(32))]
    x = x.sign()  # Equal rows are now common, in true shards too.
    return found, fitted(make(parallel), next(loaders(torch.arange(rank, 40, size))))


@job
def a_torchmetrics_object_sees_each_sample_once(parallel, folder):
    from torchmetrics import SumMetric

    class Count(SumMetric):
        def update(self, prediction, target):
            super().update(torch.ones(len(target)))

    trainer = make(parallel, metrics={"count": Count()})
    for count in (1, 11):
        assert trainer.evaluate(rows(count), batch_size=4)["count"] == count


@job
def estimators_work_alone_in_each_process(parallel, folder):
    from treadle.sklearn import Regressor

    x = rows()[0].numpy()
    for members in (1, 2) if place()[0] else ():
        regressor = Regressor(epochs=2, n_members=members, module__width=4).fit(x, x[:, 0])
        assert regressor.predict(x).shape == (23,)


@job
def loggers_have_one_writer_and_any_process_can_report(parallel, folder):
    import pandas as pd

    trainer = make(parallel, run=folder, callbacks=[td.CSVLogger()])
    found = fitted(trainer, rows(), rows(5), batch_size=6)
    logged = pd.read_csv(folder / "logs.csv").query("name == 'valid_loss'")["value"]
    np.testing.assert_allclose(logged, [row["valid_loss"] for row in found["rows"]])
    assert "valid_loss" in td.report(folder, folder / "report.html").read_text()


@job
def each_holds_its_part(parallel, folder):
    trainer = make(parallel, nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 4)))
    fitted(trainer, rows())
    moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
    for tensor in (*trainer.model.parameters(), *moments):
        own = tensor.to_local() if parallel == "fsdp" else tensor
        assert own.numel() * (2 if parallel == "fsdp" else 1) == tensor.numel()


@job
def a_small_model_takes_one_all_reduce_in_an_update(parallel, folder):
    from treadle.distributed.process_group import DistributedGroup

    calls, all_reduce = [], DistributedGroup.all_reduce
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DistributedGroup, "all_reduce", lambda *a: (calls.append(a), all_reduce(*a)))
        found = fitted(make(parallel, accumulate=3), rows(), batch_size=4)
    assert len(calls) == found["step"] == 4


@job
def all_fall_back_to_the_tier_of_one_that_cannot_compile(parallel, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "has_cpp_compiler", lambda: place()[0] == 0)
        trainer = make(parallel, compile=True)
        found = fitted(trainer, rows(), batch_size=6)
    assert trainer.explain().startswith("eager")
    return found


@job
def ranks_take_their_own_branches_between_regions(parallel, folder):
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x.tanh() if x[0, 0] > 0 else x)

    def trained(compile):
        trainer = make(parallel, Branching(*network()), compile=compile)
        return fitted(trainer, rows(), batch_size=6, epochs=4)["weights"], trainer.explain()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(regions, "CALL", 0)
        (found, explained), (wanted, _) = trained(True), trained(False)
    assert explained.startswith("compiled between graph breaks, in "), explained
    torch.testing.assert_close(found, wanted)
    return found


@job
def throughput_counts_all_ranks(parallel, folder):
    class Tokens:
        weight_unit = "tokens"

        def __call__(self, model, batch):
            return td.Output(model(batch[0]).square().mean(), weight=5 * len(batch[0]))

    class Clock(td.Callback):
        """Has every epoch take two seconds."""

        def before_epoch(self, trainer):
            seconds["step"] += 2

    seconds = dict.fromkeys(timing.ACTIVITIES, 0.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing.Timing, "state_dict", lambda _: dict(seconds))
        by_samples = make(parallel, callbacks=[Clock()])
        by_tokens = make(parallel, loss=None, task=Tokens(), metrics=(), callbacks=[Clock()])
        for trainer in (by_samples, by_tokens):
            fitted(trainer, rows(19), batch_size=6)  # Its last batch leaves a rank with none.
    assert by_samples.history.throughput["samples_per_second"].iloc[-1] == 19 / 2
    assert by_tokens.history.throughput["tokens_per_second"].iloc[-1] == 19 * 5 / 2


def buckets_are_sent_during_the_last_backward_pass(parallel, folder):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            events.extend("m" * (function is torch.ops.aten.mm.default))
            return function(*arguments, **options or {})

    def backward(*arguments, **options):
        with Products():
            plain_backward(*arguments, **options)
        events.append("|")

    def all_reduce(tensor, **options):
        events.extend("B" * options.get("async_op", False))
        return plain_all_reduce(tensor, **options)

    plain_backward, plain_all_reduce = eager_calls._engine_run_backward, dist.all_reduce
    for compile in (False, True):
        events, model = [], network(nn.Tanh(), nn.Linear(7, 7))
        trainer = make(parallel, model, accumulate=2, compile=compile)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(eager_calls, "_engine_run_backward", backward)
            patch.setattr(dist, "all_reduce", all_reduce)
            fitted(trainer, rows(24), batch_size=6)
        assert trainer.explain().startswith("whole step compiled" if compile else "eager")
        # In each update: a pass that sends nothing, then one with products between its buckets.
        assert re.fullmatch(r"(m+\|(m+B+){2,}\|){4}", "".join(events)), "".join(events)


def an_error_in_the_backward_pass_is_printed_and_releases_the_others(parallel, folder):
    def fail(gradient):
        if trainer.rank == 1 and trainer.state.step == 1:
            raise MemoryError("out of memory")

    trainer, printed = make(parallel), io.StringIO()
    hook = trainer.model[0].weight.register_hook(fail)  # The first buckets have gone by then.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("treadle"), "handlers", [logging.StreamHandler(printed)])
        with pytest.raises(MemoryError if trainer.rank == 1 else td.ParallelError) as caught:
            fitted(trainer, rows(), batch_size=6)
    assert ("rank 1 failed with MemoryError" in printed.getvalue()) == (trainer.rank == 1)
    dist.barrier()  # The others were released while the error, with its frames, was still held.
    del caught
    hook.remove()
    return fitted(trainer, rows(), batch_size=6)


def a_resume_adds_up_in_the_same_order(parallel, folder):
    wanted = long_fit(parallel, folder / "unbroken", rows())
    interrupted(parallel, folder / "resumed", rows())
    assert_same(long_fit(parallel, folder / "resumed", rows()), wanted)
    return wanted


def collectives_stay_within_a_subgroup(parallel, folder):
    rank, everyone = place()[0], process_group.join(timeout=60)
    group, total = everyone.subgroup([[0], [1, 2]]), torch.tensor([rank + 1.0])
    with everyone.together():
        group.all_reduce(total)
        first = torch.tensor([rank])
        group.broadcast_tensors([first])
        return group.rank, total.item(), first.item(), group.all_gather([rank] * 1000)[-1][0]


def interrupt_the_launcher(folder, console=False):
    def press(trainer):
        os.kill(os.getppid(), signal.SIGINT)
        if console:  # That of Windows sends Ctrl-C to every process that is attached to it.
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGINT)

    trainer = make("auto", run=folder, callbacks=[At(2, press)])
    trainer.fit(DataLoader(Samples(), 6), epochs=10**6, progress=False)


def crash(parallel):
    def fail(module, inputs):
        if place()[0] == 1 and trainer.state.step == 1:
            raise KeyError("its own")

    trainer = make(parallel)
    trainer.model[1].register_forward_pre_hook(fail)
    fitted(trainer, rows(), batch_size=6)


def script(folder):
    """What `torchrun` runs: once unbroken, and once with a worker that is killed in mid-epoch."""

    def die(trainer):
        if not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    for name, callbacks in (("unbroken", []), ("broken", [At(7, die)])):
        model = network(nn.BatchNorm1d(7), nn.Dropout(0.3))
        run = td.Run(folder / name, resume=True, save_every=2)
        trainer = make("auto", model, run=run, callbacks=callbacks)
        trainer.fit(rows(), rows(7, 2), epochs=3, batch_size=6, progress=False)
        np.savez(folder / f"{name}-{trainer.rank}-of-{trainer.processes}", **weights(trainer))


if __name__ == "__main__":
    import pathlib
    import sys

    script(pathlib.Path(sys.argv[1]))
