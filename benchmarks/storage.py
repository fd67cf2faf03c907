"""What run folders, resumes and checkpoints cost."""

import contextlib
import itertools
import statistics
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td
from benchmarks.workloads import WORKLOADS


def timed(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def run_folder(scratch, lengths=((20, 9), (100, 5))):
    """Whole compiled fits of `mlp`, with validation, with and without a default run folder."""
    workload = WORKLOADS["mlp"]
    x, y = workload.data()
    model, task = workload.model(), td.Supervised(workload.loss)
    trainers = [td.Trainer(model, task=task, compile=True, run=run) for run in (None, scratch)]

    def fit(trainer, epochs):
        return timed(trainer.fit, (x, y), (x[:640], y[:640]), epochs=epochs, progress=False)

    for trainer in trainers:
        fit(trainer, 1)
    for epochs, pairs in lengths:
        ratios = []
        for pair in range(pairs):
            seconds = {side: fit(trainers[side], epochs) for side in (pair % 2, 1 - pair % 2)}
            ratios.append(seconds[1] / seconds[0])
        low, middle, high = (100 * (ratio - 1) for ratio in statistics.quantiles(ratios, n=4))
        print(
            f"| Run folder, fits of {500 * epochs:,} `mlp` updates | {middle:+.1f}% "
            f"(quartiles {low:+.1f} to {high:+.1f}) |"
        )


class Rows(torch.utils.data.Dataset):
    def __init__(self, *columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, index):
        return tuple(column[index] for column in self.columns)


class Halt(td.Callback):
    """Ends the process's part of the run with the first update after `step`."""

    def __init__(self, step):
        self.step = step

    def after_step(self, trainer):
        if trainer.state.step > self.step:
            raise InterruptedError


def resume(scratch):
    """From making the trainer to the end of its first update, deep inside one long epoch."""
    arrays = torch.randn(110_000, 2), torch.randn(110_000, 1)

    def attempt(data, folder, step):
        run = td.Run(folder, resume=True, save_every=step)
        trainer = td.Trainer(
            nn.Linear(2, 1), F.mse_loss, optimizer="sgd", compile=False, seed=0, run=run
        )
        with contextlib.suppress(InterruptedError):
            trainer.fit(data, batch_size=1, callbacks=[Halt(step)], progress=False)

    for name, data in (("arrays", arrays), ("a Dataset", Rows(*arrays))):
        folders = {step: scratch / f"{name}-{step}" for step in (100, 100_000)}
        seconds = {step: [] for step in folders}
        for _, (step, folder) in itertools.product(range(12), folders.items()):
            seconds[step].append(timed(attempt, data, folder, step))
        early, late = (1e3 * statistics.median(times[1:]) for times in seconds.values())
        history = 1e3 * min(
            timed(lambda f=folders[100_000]: td.Run.open(f).history) for _ in range(5)
        )
        print(
            f"| Resume on {name}, at step 100 and at 100,000 | {early:.0f} and {late:.0f} ms, "
            f"of which the long history takes {history:.0f} |"
        )


@contextlib.contextmanager
def watching_memory(extra):
    """Add to `extra` the most memory, in MB, that the block takes beyond what is in use."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        extra.append((max(sizes) - sizes[0]) / 2**20)


def large_checkpoint(scratch):
    """How long training stands still for a checkpoint, beside `torch.save` of the same state."""
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(30)))
    data = torch.randn(2, 2048), torch.randn(2, 2048)
    ours, theirs, extra = [], [], []

    class Stall(td.Callback):
        """Times the gap between two updates, in which every fourth brings a checkpoint."""

        def before_step(self, trainer):
            if trainer.state.step % 4 == 0 and trainer.state.step:
                ours.append(time.perf_counter() - self.paused)
                self.stack.close()

        def after_step(self, trainer):
            if trainer.state.step % 4 == 3:
                time.sleep(4)  # The disk has settled before either is timed.
                state = {"model": model.state_dict(), "optimizer": trainer.optimizer.state_dict()}
                theirs.append(timed(torch.save, state, scratch / "state.pt"))
                (scratch / "state.pt").unlink()
            if trainer.state.step % 4 == 0:
                self.stack = contextlib.ExitStack()
                self.stack.enter_context(watching_memory(extra))
                self.paused = time.perf_counter()

    run = td.Run(scratch / "run", save_every=4)
    trainer = td.Trainer(model, F.mse_loss, compile=False, run=run, callbacks=[Stall()])
    trainer.fit(data, steps=13, valid_every=13, progress=False)
    print(
        f"| Checkpoint of a 500 MB model with AdamW | stalls {statistics.median(ours):.2f} s "
        f"(`torch.save`: {statistics.median(theirs):.2f} s), {max(extra):.0f} MB more memory |"
    )


def main():
    print("\n### storage\n\n| | |\n|---|---|")
    for benchmark in (run_folder, resume, large_checkpoint):
        with tempfile.TemporaryDirectory() as scratch:
            benchmark(Path(scratch))
