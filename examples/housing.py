"""Predict California house values from a DataFrame, with the whole step compiled.

    python examples/housing.py housing.csv

The file is the California housing table, with `median_house_value` and `ocean_proximity` among
its columns. A random fifth of its rows is held out as the test set.
"""

import argparse

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td

TARGET = "median_house_value"
SKEWED = ["total_rooms", "total_bedrooms", "population", "households", "median_income"]
DOLLARS_PER_UNIT = 100_000

Part = tuple[pd.DataFrame, pd.Series]


def read(path: str) -> Part:
    table = pd.read_csv(path)
    features = pd.get_dummies(table.drop(columns=TARGET))
    features[SKEWED] = np.log(features[SKEWED])
    return features, table[TARGET] / DOLLARS_PER_UNIT


def standardise(train: Part, test: Part) -> list[Part]:
    """Scale the numeric columns and fill their gaps, by the training rows alone."""
    numbers = train[0].select_dtypes("number")
    mean, deviation = numbers.mean(), numbers.std()
    return [
        (x.assign(**((x[numbers.columns] - mean) / deviation).fillna(0)), y)
        for x, y in (train, test)
    ]


def mlp(inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Train an MLP on California house values.")
    parser.add_argument("path", help="the table, as a CSV file")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--eager", action="store_true", help="do not compile")
    arguments = parser.parse_args()

    train, test = standardise(*td.split(read(arguments.path), 0.2))

    torch.manual_seed(0)
    model = mlp(train[0].shape[1])
    trainer = td.Trainer(
        model, F.mse_loss, lr=1e-2, metrics=["r2", "mae"], compile=not arguments.eager, seed=0
    )
    trainer.fit_one_cycle(train, epochs=arguments.epochs)
    print(trainer.explain())
    scores = trainer.evaluate(test)
    print(f"Test R2: {scores['r2']:.4f}, mean error: ${scores['mae'] * DOLLARS_PER_UNIT:,.0f}")


if __name__ == "__main__":
    main()
