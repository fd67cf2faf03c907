"""Train a small convolutional network on MNIST digits, with the whole step compiled.

    python examples/mnist.py mnist_10k.npz

The file holds `x`, uint8 images of shape (N, 28, 28), and their labels `y`. The first four fifths
are for training, and the last fifth is the test set.
"""

import argparse

import numpy as np
import torch
from torch import nn

import treadle as td


def cnn() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small CNN on MNIST digits.")
    parser.add_argument("path", help="an .npz file with images `x` and labels `y`")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--eager", action="store_true", help="do not compile")
    arguments = parser.parse_args()

    with np.load(arguments.path) as file:
        images, labels = file["x"][:, None].astype(np.float32) / 255, file["y"]
    edge = len(images) * 4 // 5
    train, test = (images[:edge], labels[:edge]), (images[edge:], labels[edge:])

    torch.manual_seed(0)
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    trainer = td.Trainer(
        cnn(), loss, lr=1e-2, metrics=["accuracy"], compile=not arguments.eager, seed=0
    )
    trainer.fit_one_cycle(train, epochs=arguments.epochs, batch_size=32)
    print(trainer.explain())
    print(f"Test accuracy: {trainer.evaluate(test)['accuracy']:.4f}")


if __name__ == "__main__":
    main()
