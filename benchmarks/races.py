"""The races of training speed."""

import os
import statistics

from benchmarks.contenders import (
    KERAS_PYTHON,
    OURS,
    PLAIN,
    TOOLBOX,
    compiled_model,
    keras_contenders,
)
from benchmarks.everyday import EVERYDAY
from benchmarks.profiled import PROFILED
from benchmarks.race import heading, race, row, speed, steady, take_turns
from benchmarks.unseen import UNSEEN
from benchmarks.workloads import WORKLOADS


def against_all(name, target, steps_per_execution):
    if not KERAS_PYTHON.exists():
        print("\nKeras is left out: `make bench` builds its environment.")
        steps_per_execution = ()
    race(name, WORKLOADS[name], PLAIN | keras_contenders(name, steps_per_execution), target=target)


def mlp():
    against_all("mlp", 1, (8, 32, 125))


def cnn():
    against_all("cnn", 1.5, (1, 10))


def transformer():
    against_all("transformer", 3.5, (1, 10))


def transformer_without_dropout():
    race("transformer without dropout", WORKLOADS["transformer-no-dropout"], PLAIN)


def toolbox():
    race("mlp with one cycle, clipping and EMA", WORKLOADS["mlp"], TOOLBOX, 21, cold=False)


def without_amd_kernels(*arguments):
    os.environ["TREADLE_AMD_KERNELS"] = "0"
    OURS["treadle, compiled"](*arguments)


def survey(title, workloads, rounds=5):
    """Race on many models. A lead is over the faster of the tuned loop and `torch.compile`."""
    contenders = OURS | {"peer": compiled_model, "not AMD": without_amd_kernels}
    heading(
        title, "tuned loop, µs a step", "torch.compile(model)", "treadle, compiled", "its lead",
        "without the AMD kernels", "treadle, eager", "tier",
    )  # fmt: skip
    table = []
    for name, workload in workloads.items():
        laps = take_turns(workload, contenders, rounds, cold=False)
        tuned, compiled, eager, peer, not_amd = map(steady, laps.values())
        fastest = min(tuned, peer, key=statistics.median)
        pairs = (tuned, peer), (tuned, compiled), (fastest, compiled), (fastest, not_amd)
        table.append([speed(*pair)[0] for pair in (*pairs, (tuned, eager))])
        cells = (f"{ratio:.2f}x" for ratio in table[-1])
        tier = laps["treadle, compiled"][-1].tier
        row(name, f"{statistics.median(tuned) * 1e6:,.0f}", *cells, tier)
    for name, summary in (("geometric mean", statistics.geometric_mean), ("lowest", min)):
        row(name, "", *(f"{summary(column):.2f}x" for column in zip(*table, strict=True)), "")
    print("\nThe targets are a lead of 2x on the mean and 1x on each, and 0.95x for eager on each.")


def everyday():
    survey("everyday models", EVERYDAY | PROFILED)


def unseen():
    survey("unseen models", UNSEEN)
