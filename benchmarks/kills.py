"""Kill a training process at random moments, restart it until it ends, and compare the result.

    python benchmarks/kills.py --kills 200 [--compile]

The run has dropout, BatchNorm, a shuffling loader with a worker, accumulation, one cycle and EMA,
and saves after every update, so that many kills land in a save. Each attempt is a fork of this
process, which has imported torch and done nothing else.
"""

import argparse
import importlib
import math
import multiprocessing
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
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


class StepResult(td.Callback):
    """Tell the parent of each update."""

    def __init__(self, updates) -> None:
        self.updates = updates

    def after_step(self, trainer) -> None:
        self.updates.release()


def train(folder: Path, epochs: int, compile: bool, updates) -> None:
    """The user's script: the same text starts the run and resumes it."""
    os.setsid()  # The kill takes the loader's worker too.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3)
    trainer = td.Trainer(
        nn.Sequential(*layers), F.cross_entropy, lr=0.01, metrics=["accuracy"], accumulate=2,
        callbacks=[td.EMA(0.9), StepResult(updates)], compile=compile, device="cpu",
        run=td.Run(folder, resume=True, save_every=1),
    )  # fmt: skip
    data = Noisy()
    loader = DataLoader(data, batch_size=8, shuffle=True, num_workers=1)
    trainer.fit_one_cycle(loader, (data.x, data.x[:, :3].argmax(1)), epochs=epochs, progress=False)
    if compile and not trainer.explain().startswith("whole step"):
        raise SystemExit(f"Not compiled: {trainer.explain()}")


def attempt(folder: Path, epochs: int, compile: bool, chance: random.Random | None) -> bool:
    """Run the script, and with `chance` kill it. Tells whether it was killed."""
    updates = FORK.Semaphore(0)
    process = FORK.Process(target=train, args=(folder, epochs, compile, updates))
    process.start()
    if chance is not None:
        for _ in range(chance.randint(0, MOST_UPDATES)):  # With none, it is killed as it resumes.
            while not updates.acquire(timeout=0.1) and process.is_alive():
                pass
        time.sleep(chance.uniform(0, LONGEST_DELAY))
        if process.is_alive():
            (os.killpg if os.getpgid(process.pid) == process.pid else os.kill)(
                process.pid, signal.SIGKILL
            )
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise SystemExit(f"An attempt failed with the status {process.exitcode}.")
    return process.exitcode != 0


def saved_step(folder: Path) -> int:
    """Give the newest checkpoint's step, having checked that every checkpoint is whole."""
    checkpoints = td.Run.open(folder).checkpoints if (folder / "run.json").exists() else []
    for checkpoint in checkpoints:
        checkpoint.verify()
    return checkpoints[-1].info["step"] if checkpoints else 0


def result(folder: Path) -> dict[str, object]:
    """Give the bytes of a run's weights, averages and history, times aside."""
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
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for module in ("torch._dynamo", "torch._inductor.compile_fx")[: 1 + options.compile]:
        importlib.import_module(module)  # Once here, and not in every attempt.

    epochs = 1 + math.ceil(options.kills * (MOST_UPDATES + 2) / UPDATES_PER_EPOCH)
    chance, kills, in_saves, reached = random.Random(options.seed), 0, 0, 0
    with tempfile.TemporaryDirectory() as root:
        unbroken, broken = Path(root, "unbroken"), Path(root, "broken")
        attempt(unbroken, epochs, options.compile, None)
        while attempt(broken, epochs, options.compile, chance if kills < options.kills else None):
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
