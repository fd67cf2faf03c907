"""Cross-validated water solubility, with error bars.

    python examples/solubility.py delaney-processed.csv

The file is Delaney's ESOL table, as MoleculeNet gives it. Its column of ESOL predictions comes from
a model that was fitted to the target, and is left out. All folds of all repeats train at once.
"""

import argparse
import re

import numpy as np
import pandas as pd
import torch.nn.functional as F
from sklearn.model_selection import RepeatedKFold
from torch import nn

import treadle as td

TARGET = "measured log solubility in mols per litre"
DESCRIPTORS = [
    "Minimum Degree", "Molecular Weight", "Number of H-Bond Donors", "Number of Rings",
    "Number of Rotatable Bonds", "Polar Surface Area",
]  # fmt: skip
# Atoms and bonds to count in each SMILES string; lower case is aromatic.
SYMBOLS = ["Cl", "Br", "C", "c", "N", "n", "O", "o", "S", "s", "F", "I", "P", "=", "#", "("]
FOLDS = 5


def read(path: str) -> tuple[pd.DataFrame, pd.Series]:
    table = pd.read_csv(path)
    found = table["smiles"].str.findall("|".join(map(re.escape, SYMBOLS)))
    counts = pd.DataFrame([map(tokens.count, SYMBOLS) for tokens in found], columns=SYMBOLS)
    return table[DESCRIPTORS].join(counts), table[TARGET]


def mlp() -> nn.Module:
    inputs = len(DESCRIPTORS) + len(SYMBOLS)
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Cross-validate an MLP on water solubility.")
    parser.add_argument("path", help="the table, as a CSV file")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=4)
    arguments = parser.parse_args()

    x, y = read(arguments.path)
    found = td.cross_validate(
        mlp, F.mse_loss, (x, y),
        cv=RepeatedKFold(n_splits=FOLDS, n_repeats=arguments.repeats, random_state=0),
        callbacks=[td.Standardize(target=True)], metrics=["rmse", "mae", "r2"],
        lr=1e-2, schedule=td.OneCycle(), epochs=arguments.epochs, batch_size=32,
    )  # fmt: skip
    print(found.ensemble.explain())
    print(f"Mean ± standard deviation over {len(found.folds)} folds, in log mol/L:")
    for name, (mean, deviation) in found.summary.drop("loss").iterrows():
        print(f"  {str(name).upper()}: {mean:.3f} ± {deviation:.3f}")
    error = np.sqrt(np.mean((found.predictions[:, 0] - y) ** 2))
    print(f"RMSE of the out-of-fold predictions, averaged over the repeats: {error:.3f}")


if __name__ == "__main__":
    main()
