"""Small models on two ranks against a hand-written DDP loop, and the memory that FSDP holds."""

import copy
import statistics
import time
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import treadle as td
from benchmarks.peak import peak_megabytes
from benchmarks.race import heading, keep_freed_memory, row, speed
from benchmarks.workloads import BATCH_SIZE, WORKLOADS
from treadle.distributed import reducer

PROCESSES = 2
ROUNDS = 7
RACED = ("mlp", "cnn")
TIME_TARGET = 1.05
MEMORY_TARGET = 0.6


def by_hand(model, loss, data):
    """Return a function for one epoch of the loop that an expert would write."""
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    generator = torch.Generator().manual_seed(0)
    inputs, target = data

    def epoch():
        order = torch.randperm(len(inputs), generator=generator)[dist.get_rank() :: PROCESSES]
        for rows in order.split(BATCH_SIZE // PROCESSES):
            optimizer.zero_grad()
            loss(wrapped(inputs[rows]), target[rows]).backward()
            optimizer.step()

    return epoch


def with_treadle(model, loss, data, compile):
    trainer = td.Trainer(model, loss, compile=compile, device="cpu", seed=0)
    return lambda: trainer.fit(data, batch_size=BATCH_SIZE, progress=False)


def through_ddp(model, loss, data):
    """Return an eager epoch as it would be without the single all-reduce for small models."""
    limit = sum(parameter.nbytes for parameter in model.parameters()) - 1
    return patch.object(reducer, "BUCKET_BYTES", limit)(with_treadle(model, loss, data, False))


def race(name):
    """Return each contender's seconds for each update, in epochs that take turns."""
    torch.set_num_threads(1)
    keep_freed_memory()
    torch.manual_seed(0)
    workload = WORKLOADS[name]
    model, data = workload.model(), workload.data()
    epochs = {
        "hand-written DDP": by_hand(copy.deepcopy(model), workload.loss, data),
        "treadle, eager": with_treadle(copy.deepcopy(model), workload.loss, data, False),
        "treadle, compiled": with_treadle(copy.deepcopy(model), workload.loss, data, True),
        "treadle, eager, through DDP": through_ddp(copy.deepcopy(model), workload.loss, data),
    }
    times = {contender: [] for contender in epochs}
    for _ in range(ROUNDS + 1):
        for contender, epoch in epochs.items():
            dist.barrier()
            started = time.perf_counter()
            epoch()
            times[contender].append((time.perf_counter() - started) * BATCH_SIZE / len(data[0]))
    return {contender: seconds[1:] for contender, seconds in times.items()}


def held(parallel):
    """Return the MB of parameters and optimizer state in this process, and its peak."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(20)))
    trainer = td.Trainer(model, F.mse_loss, compile=False, device="cpu", parallel=parallel)
    trainer.fit((torch.randn(64, 2048),) * 2, steps=3, progress=False)
    states = [tensor for state in trainer.optimizer.state.values() for tensor in state.values()]
    own = [t.to_local() if hasattr(t, "to_local") else t for t in (*model.parameters(), *states)]
    return sum(tensor.untyped_storage().nbytes() for tensor in own) / 2**20, peak_megabytes()


def main():
    for name in RACED:
        times = td.launch(race, PROCESSES, name)[0]
        baseline = times["hand-written DDP"]
        title = f"{name} on {PROCESSES} one-thread processes"
        heading(title, "µs a step", f"time (quartiles); the target is at most {TIME_TARGET}x")
        for contender, seconds in times.items():
            row(contender, f"{statistics.median(seconds) * 1e6:,.0f}", speed(seconds, baseline)[1])

    alone, alone_peak = td.launch(held, 1, "auto")[0]
    sharded, peak = max(td.launch(held, PROCESSES, "fsdp"))
    share = f"share; the target is at most {MEMORY_TARGET:.0%}"
    heading("Memory in each process", "parameters and optimizer, MB", share, "peak MB")
    row("one process", f"{alone:,.0f}", "100%", f"{alone_peak:,.0f}")
    row(f"FSDP on {PROCESSES}", f"{sharded:,.0f}", f"{sharded / alone:.0%}", f"{peak:,.0f}")
