"""Train a classifier on scikit-learn's bundled digits, score it and plot its curves.

python examples/digits.py
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import treadle as td

PLOT = "out/digits.png"


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    rest, test = td.split((pixels / 16, labels), 0.2, stratify=True)
    train, valid = td.split(rest, 0.15, stratify=True)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
    trainer = td.Trainer(model, F.cross_entropy, lr=2e-2, metrics=["accuracy"], seed=0)
    history = trainer.fit_one_cycle(train, valid, epochs=20)

    print(f"Held-out accuracy: {trainer.evaluate(test)['accuracy']:.4f}")
    history.plot(PLOT)
    print(f"The curves are in {PLOT}")


if __name__ == "__main__":
    main()
