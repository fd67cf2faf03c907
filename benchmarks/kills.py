"""Kill a training process at random moments, restart it until it ends, and compare the result.

    python benchmarks/kills.py --kills 200 [--compile] [--ranks 3]

The run has dropout, BatchNorm, a shuffling loader with a worker, accumulation, one cycle and EMA,
and saves after every update. Half of the kills wait for a save to begin. Each attempt is a fork of
this process, which has imported torch and done nothing else.

With `--ranks`, FSDP shards a model that was built on the meta device and has a frozen layer. One
rank is killed first, and the others a moment later.
"""

import argparse
import importlib
import math
import multiprocessing
import os
import random
import secrets
import signal
import socket
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import treadle as td

FORK = multiprocessing.get_context("fork")
UPDATES_PER_EPOCH = 6
MOST_UPDATES = 4  # In an attempt, before its kill is timed.
LONGEST_DELAY = 0.02


class Noisy(Dataset):
    """Samples with noise from all three generators."""

    def __init__(self) -> None:
        self.x = torch.randn(16 * UPDATES_PER_EPOCH, 4, generator=torch.Generator().manual_seed(1))

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        noise = torch.rand(4) + np.random.rand() + random.random()
        return self.x[index] + 0.1 * noise, self.x[index, :3].argmax()


class Signal(td.Callback):
    """Tell the parent of each update."""

    def __init__(self, updates) -> None:
        self.updates = updates

    def after_step(self, trainer) -> None:
        self.updates.release()


def build(sharded: bool) -> nn.Module:
    with torch.device("meta" if sharded else "cpu"):
        layers = [nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3)]
        if sharded:
            layers[1:1] = nn.Linear(8, 2500).requires_grad_(False), nn.Linear(2500, 8)
        return nn.Sequential(*layers)


def train(folder: Path, epochs: int, options, updates, rank: int, store: Path) -> None:
    """The user's script: the same text starts the run and resumes it."""
    os.setsid()  # The kill takes the loader's worker too.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if sharded := options.ranks > 1:
        loopback = {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}
        os.environ["GLOO_SOCKET_IFNAME"] = loopback.pop()
        dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=options.ranks)
    trainer = td.Trainer(
        build(sharded), F.cross_entropy, lr=0.01, metrics=["accuracy"], accumulate=2,
        callbacks=[td.EMA(0.9), *[Signal(updates)] * (rank == 0)], compile=options.compile,
        device="cpu", parallel="fsdp", run=td.Run(folder, resume=True, save_every=1),
    )  # fmt: skip
    data = Noisy()
    loader = DataLoader(data, batch_size=8, shuffle=True, num_workers=0 if sharded else 1)
    trainer.fit_one_cycle(loader, (data.x, data.x[:, :3].argmax(1)), epochs=epochs, progress=False)
    if options.compile and not trainer.explain().startswith("model" if sharded else "whole step"):
        raise SystemExit(f"Not compiled: {trainer.explain()}")
    if sharded:
        dist.barrier()


def attempt(folder: Path, epochs: int, options, chance: random.Random | None) -> bool:
    """Run the script, and with `chance` kill it. Return whether it was killed."""
    updates, store = FORK.Semaphore(0), folder.with_name(f"store-{secrets.token_hex(8)}")
    ranks = [
        FORK.Process(target=train, args=(folder, epochs, options, updates, rank, store))
        for rank in range(options.ranks)
    ]
    litter = set(folder.glob("checkpoints/.*"))
    for process in ranks:
        process.start()
    if chance is not None:
        for _ in range(chance.randint(0, MOST_UPDATES)):  # With none, it is killed as it resumes.
            while not updates.acquire(timeout=0.1) and ranks[0].is_alive():
                pass
        if chance.random() < 0.5:
            while ranks[0].is_alive() and set(folder.glob("checkpoints/.*")) <= litter:
                time.sleep(0.001)
        for process in chance.sample(ranks, len(ranks)):
            time.sleep(chance.uniform(0, LONGEST_DELAY))
            if process.is_alive():
                kill = os.killpg if os.getpgid(process.pid) == process.pid else os.kill
                kill(process.pid, signal.SIGKILL)
    for process in ranks:
        process.join()
    codes = {process.exitcode for process in ranks}
    if codes != {0} and -signal.SIGKILL not in codes:  # A rank fails when another is killed.
        raise SystemExit(f"An attempt failed with the statuses {codes}.")
    return codes != {0}


def saved_step(folder: Path) -> int:
    """Return the newest checkpoint's step, having checked that every checkpoint is intact."""
    checkpoints = td.Run.open(folder).checkpoints if (folder / "run.json").exists() else []
    for checkpoint in checkpoints:
        checkpoint.verify()
    return checkpoints[-1].info["step"] if checkpoints else 0


def result(folder: Path) -> dict[str, object]:
    """Return the bytes of a run's weights, averages and history, times aside."""
    run = td.Run.open(folder)
    newest, history = run.checkpoint(), run.history
    groups = {
        "weights": newest.state()["model"],
        "average": newest.weights(),
        "best": run.checkpoint("best").weights(),
        "steps": history.step_columns(),
        "epochs": history.epochs.drop(columns="seconds"),
    }
    return {
        f"{group} {name}": np.asarray(values).tobytes()
        for group, members in groups.items()
        for name, values in members.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    modules = ["torch._dynamo", *["torch._inductor.compile_fx"] * options.compile]
    modules += ["torch.distributed.fsdp", "torch.distributed.checkpoint"] * (options.ranks > 1)
    torch.set_num_threads(1)  # A fork cannot use the thread pool of its parent.
    for module in modules:
        importlib.import_module(module)  # Once here, and not in every attempt.

    epochs = 1 + math.ceil(options.kills * (MOST_UPDATES + 2) / UPDATES_PER_EPOCH)
    chance, kills, in_saves, reached = random.Random(options.seed), 0, 0, 0
    with tempfile.TemporaryDirectory() as root:
        unbroken, broken = Path(root, "unbroken"), Path(root, "broken")
        attempt(unbroken, epochs, options, None)
        while attempt(broken, epochs, options, chance if kills < options.kills else None):
            kills += 1
            in_saves += any(broken.glob("checkpoints/.*"))
            before, reached = reached, saved_step(broken)
            if reached < before:
                raise SystemExit(f"Kill {kills} lost the checkpoint of step {before}.")
        expected, found = result(unbroken), result(broken)
    if different := [name for name in expected if found.get(name) != expected[name]]:
        raise SystemExit(f"After {kills} kills these differ from the unbroken run: {different}")
    print(f"{kills} kills, {in_saves} of them in a save: equal to the unbroken run bit for bit.")


if __name__ == "__main__":
    main()
