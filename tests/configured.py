"""Jobs for other ranks in the tests of configs."""

import toys

import treadle as td


def numbered_runs(parallel, folder):
    trainers = [
        toys.trainer(run=td.Run(folder / "a", numbered=True), parallel=parallel) for _ in "ab"
    ]
    toys.fit(trainers[0], toys.classes())
    return [trainer.run_folder.name for trainer in trainers]
