"""The races of training speed."""

import statistics

from benchmarks.contenders import KERAS_PYTHON, OURS, PLAIN, TOOLBOX, keras_contenders
from benchmarks.everyday import EVERYDAY
from benchmarks.race import ROUNDS, heading, race, row, speed, steady, take_turns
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


def everyday(workloads=EVERYDAY, rounds=ROUNDS):
    heading("everyday models", "tuned loop, µs a step", "compile=True", "eager", "tier reached")
    speeds = []
    for name, workload in workloads.items():
        laps = take_turns(workload, OURS, rounds, cold=False)
        baseline, *ours = map(steady, laps.values())
        ratios, cells = zip(*(speed(baseline, steps) for steps in ours), strict=True)
        speeds.append(ratios)
        tier = laps["treadle, compiled"][-1].tier
        row(name, f"{statistics.median(baseline) * 1e6:,.0f}", *cells, tier)
    for name, summary in (
        ("geometric mean (target 2x)", statistics.geometric_mean),
        ("lowest (target 0.95x)", min),
    ):
        row(name, "", *(f"{summary(column):.2f}x" for column in zip(*speeds, strict=True)), "")
