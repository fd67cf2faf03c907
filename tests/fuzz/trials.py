"""Train random models with `compile=True`, and compare each with a plain loop.

    PYTHONPATH=tests python -m fuzz.trials LOG FIRST STOP   # Runs the seeds that LOG lacks.
    PYTHONPATH=tests python -m fuzz.trials LOG              # Prints the tally.

The draws run in a worker process, so a crash or a hang is recorded as that draw's outcome.
"""

import copy
import faulthandler
import json
import logging
import multiprocessing
import random
import re
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from fuzz.random_models import IDS, Noise, draw_model
from torch import optim

import treadle as td

STEPS = 8
# A large epsilon keeps the optimizers from amplifying the rounding of a gradient that is zero.
OPTIMIZERS = [
    partial(optim.SGD, lr=0.05),
    partial(optim.SGD, lr=0.02, momentum=0.9, nesterov=True, weight_decay=0.01),
    partial(optim.AdamW, lr=0.005, eps=1e-3),
    partial(optim.Adam, lr=0.005, eps=1e-3, amsgrad=True),
    partial(optim.RMSprop, lr=0.002, eps=1e-2, momentum=0.5),
    partial(optim.Adamax, lr=0.005, eps=1e-3),  # It has no traced rule.
]
LOSSES = [F.mse_loss, F.cross_entropy, F.smooth_l1_loss]
# The share of a tensor's change that rounding may explain, whatever a second reference shows.
ROUNDING = {"float64": 1e-6, "float32": 1e-3, "bf16": 0.1}


class Draw:
    """One seed's model, data and settings."""

    def __init__(self, seed):
        r = random.Random(seed)
        torch.manual_seed(seed)
        while True:
            self._draw(r)
            with suppress(RuntimeError):  # Eager torch refuses some blocks in some precisions.
                plain = self.by_hand(None, self.dtype, self.precision == "bf16")
                if all(each.isfinite().all() for each in plain.parameters()):
                    return

    def _draw(self, r):
        self.model, shape = draw_model(r)
        self.precision = r.choice(["float32"] * 6 + ["float64"] * 3 + ["bf16"])
        self.dtype = torch.float64 if self.precision == "float64" else torch.float32
        self.optimizer, self.loss = r.choice(OPTIMIZERS), r.choice(LOSSES)
        self.threads = 1 if self.model.wide is None else 2
        sizes = r.choice([[4], [5], [16], [17], [20], [5, 7, 6]])
        self.batches = [self._batch(sizes[step % len(sizes)], shape) for step in range(STEPS)]
        self.about = [self.precision, self.optimizer.func.__name__, f"{sizes} x {shape}"]
        self.about += [f"{self.threads} threads", *(block.name for block in self.model.blocks)]

    def _batch(self, size, shape):
        classes = self.loss is F.cross_entropy
        targets = torch.randint(3, (size,)) if classes else torch.randn(size, 3).to(self.dtype)
        return torch.randn(size, *shape).to(self.dtype), torch.randint(IDS, (size, 3)), targets

    def fit(self):
        model = copy.deepcopy(self.model).to(self.dtype)
        trainer = td.Trainer(
            model, self.loss, optimizer=self.optimizer(model.parameters()), compile=True, seed=0,
            precision="bf16" if self.precision == "bf16" else "fp32", device="cpu",
        )  # fmt: skip
        trainer.fit(self.batches, progress=False)
        return trainer

    def by_hand(self, trained, dtype, autocast=False):
        """Return the model after a plain loop that replays the random draws of `trained`."""
        model = copy.deepcopy(self.model).to(dtype)
        for at, block in enumerate(model.blocks):
            if isinstance(block, Noise) and trained is not None:
                block.replaying = True
                block.draws.copy_(trained.blocks[at].draws)
        optimizer = self.optimizer(model.parameters())
        for x, ids, y in self.batches:
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=autocast):
                loss = self.loss(model(x.to(dtype), ids), y.to(dtype) if y.ndim > 1 else y)
            loss.backward()
            optimizer.step()
        return model

    def differences(self, trained):
        """Name what differs from a plain loop by more than that loop's own rounding explains."""
        if any(getattr(block, "unrepeatable", False) for block in trained.blocks):
            return None
        plain = self.by_hand(trained, self.dtype, self.precision == "bf16")
        exact = plain if self.dtype == torch.float64 else self.by_hand(trained, torch.float64)
        found = [
            f"{key} of {ours.name}"
            for ours, theirs in zip(trained.blocks, plain.blocks, strict=True)
            for key in ("calls", "scale", "flag", "seen")
            if getattr(ours, key, None) != getattr(theirs, key, None)
        ]
        rows = min(len(batch[0]) for batch in self.batches)
        found += [b.name for b in trained.blocks if isinstance(b, Noise) and not b.is_fair(rows)]
        states = [model.state_dict() for model in (trained, plain, exact, self.model)]
        for name in states[0]:
            ours, theirs, best, start = (state[name].double() for state in states)
            allowed = ROUNDING[self.precision] * (best - start).norm() + 10 * (theirs - best).norm()
            allowed += 30 * torch.finfo(self.dtype).eps * (1 + best.norm())
            allowed += 1e-3 * (self.precision == "bf16")
            if not (error := (ours - theirs).norm()) <= allowed:
                found.append(f"{name}: off by {error:.2g}, where {allowed:.2g} is allowed")
        return found


def trial(seed):
    """Return one draw's outcome, tier and reason for any fallback."""
    draw, threads = Draw(seed), torch.get_num_threads()
    record = {"seed": seed, "about": draw.about}
    torch.set_num_threads(draw.threads)
    try:
        with patch.object(logging.getLogger("treadle"), "info") as notes:
            trainer = draw.fit()
        record["tier"], _, record["reason"] = trainer.explain().partition(": ")
        record["plain recipe"] = any("without rewrites" in c.args[0] for c in notes.call_args_list)
        differences = draw.differences(trainer.model)
        outcome = "not compared" if differences is None else "wrong" if differences else "right"
        if "in verification" in record["reason"]:
            record["alarm"] = _alarm(draw)
        return record | {"outcome": outcome, "details": differences}
    except Exception:
        return record | {"outcome": "error", "details": traceback.format_exc(-3)}
    finally:
        torch.set_num_threads(threads)


def _alarm(draw):
    """Judge a failed verification by what the draw comes to without any."""
    try:
        with patch("treadle.compile.program.verify", return_value=True):
            differences = draw.differences(draw.fit().model)
    except Exception:
        return "true"
    return "unknown" if differences is None else "true" if differences else "false"


def _watched_trial(seed):
    faulthandler.enable()
    faulthandler.dump_traceback_later(1800, exit=True)
    return trial(seed)


def read(log):
    return list(map(json.loads, log.read_text().splitlines())) if log.exists() else []


def run(log, seeds):
    pending = sorted(set(seeds) - {record["seed"] for record in read(log)})
    while pending:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, max_tasks_per_child=50) as pool:
            crashed = False
            while pending and not crashed:
                seed = pending.pop(0)
                try:
                    record = pool.submit(_watched_trial, seed).result()
                except BrokenProcessPool:
                    record, crashed = {"seed": seed, "outcome": "crash"}, True
                with log.open("a") as file:
                    print(json.dumps(record), file=file)


def tally(records):
    print(len(records), "draws")
    for key in ("outcome", "tier", "plain recipe", "alarm", "reason"):
        seeds = {}
        for record in records:
            value = re.sub(r" \(File .*|\d[\d.e+-]*", "", str(record.get(key)))[:110]
            seeds.setdefault(value, []).append(record["seed"])
        print(key)
        for value, found in sorted(seeds.items(), key=lambda item: -len(item[1])):
            print(f"{len(found):6}  {value}", found if len(found) <= 12 else "")


if __name__ == "__main__":
    if bounds := list(map(int, sys.argv[2:])):
        run(Path(sys.argv[1]), range(*bounds))
    tally(read(Path(sys.argv[1])))
