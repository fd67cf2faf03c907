"""Peak memory beside the tuned loop's, and its growth in a long fit."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.contenders import OURS, tuned_loop
from benchmarks.race import RESULTS, heading, row, take_turns
from benchmarks.workloads import BATCH_SIZE, THREE, WORKLOADS, Workload, classes

STEPS_PER_EPOCH = 5_000


def after_a_trivial_compile(model, loss, data, lap):
    torch.compile(lambda x: x.sin() + 1)(torch.ones(64))
    tuned_loop(model, loss, data, lap)


def peaks(names):
    pair = {"without": tuned_loop, "with": after_a_trivial_compile}
    without, loaded = (laps[-1].peak for laps in take_turns(WORKLOADS["mlp"], pair, 1).values())
    compiler = loaded - without
    columns = "tuned loop", "compiled", "compiled, less the compiler's own", "eager"
    heading("peak memory, MB (target 1.15x)", *columns)
    for name in names:
        laps = RESULTS.get(name) or take_turns(WORKLOADS[name], OURS, 2)
        theirs, compiled, eager = (laps[contender][-1].peak for contender in OURS)
        sizes = compiled, compiled - compiler, eager
        row(name, f"{theirs:,.0f}", *(f"{size:,.0f} ({size / theirs:.2f}x)" for size in sizes))
    print(f"\nThe compiler's own, which compiling `x.sin() + 1` adds, is {compiler:,.0f} MB.")


def growth(steps):
    data = partial(classes, (32,), 2, STEPS_PER_EPOCH * BATCH_SIZE)
    linear = Workload(partial(torch.nn.Linear, 32, 2), F.cross_entropy, data)  # To be quick.
    contender, epochs = {"treadle": OURS["treadle, compiled"]}, steps // STEPS_PER_EPOCH
    (laps,) = take_turns(linear, contender, epochs, False).values()
    sizes = ", ".join(f"{laps[epochs * quarter // 4].resident:,.0f}" for quarter in range(5))
    each = (laps[-1].resident - laps[0].resident) * 2**20 / steps
    print(
        f"Resident MB at the start and after each quarter of {steps:,} compiled updates: "
        f"{sizes}. That is {each:.0f} bytes an update, the history included."
    )


def main():
    peaks(THREE)
    growth(1_000_000)
