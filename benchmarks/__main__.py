"""Run the benchmarks, or those that are named, and print their tables in Markdown."""

import argparse
import platform
from functools import partial

import torch

from benchmarks import storage
from benchmarks.contenders import PLAIN, TOOLBOX
from benchmarks.race import race
from benchmarks.workloads import WORKLOADS

ROUNDS = 9
BENCHMARKS = {
    **{name: partial(race, name, work, PLAIN, ROUNDS) for name, work in WORKLOADS.items()},
    "toolbox": partial(race, "mlp with one cycle, clipping and EMA", WORKLOADS["mlp"], TOOLBOX, 21),
    "storage": storage.main,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(BENCHMARKS)}")
    names = parser.parse_args().names or BENCHMARKS
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {sorted(unknown)}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {platform.machine()}")
    for name in names:
        BENCHMARKS[name]()


if __name__ == "__main__":
    main()
