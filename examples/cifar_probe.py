"""Probe a pretrained ResNet on CIFAR-10 images, with its features reused and without.

    python examples/cifar_probe.py cifar10_4k.npz

The file holds `x`, uint8 images of shape (N, 32, 32, 3), and their labels `y`. The first four
fifths are for training, and the last fifth is held out. It needs `transformers`.
"""

import argparse
import time

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForImageClassification

import treadle as td

# Of ImageNet, on which the model was trained.
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def probe(name: str, train: tuple, epochs: int, reuse: bool | str) -> tuple[td.Trainer, float]:
    torch.manual_seed(0)  # For the new head.
    model = AutoModelForImageClassification.from_pretrained(
        name, num_labels=10, ignore_mismatched_sizes=True
    )
    trainer = td.Trainer(model, F.cross_entropy, lr=3e-3, metrics=["accuracy"], seed=0)
    started = time.perf_counter()
    trainer.linear_probe(train, epochs=epochs, reuse_features=reuse)
    return trainer, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description="Probe a pretrained model on CIFAR-10 images.")
    parser.add_argument("path", help="an .npz file with images `x` and labels `y`")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name or a folder")
    parser.add_argument("--size", type=int, default=32, help="the side that images are scaled to")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()

    with np.load(arguments.path) as file:
        images, labels = torch.from_numpy(file["x"]).permute(0, 3, 1, 2) / 255, file["y"]
    images = F.interpolate((images - MEAN) / DEVIATION, arguments.size, mode="bilinear")
    edge = len(images) * 4 // 5
    train, test = (images[:edge], labels[:edge]), (images[edge:], labels[edge:])

    reused, fast = probe(arguments.model, train, arguments.epochs, "auto")
    plain, slow = probe(arguments.model, train, arguments.epochs, False)
    pairs = zip(reused.model.parameters(), plain.model.parameters(), strict=True)
    print(reused.explain())
    print(f"Seconds with reuse: {fast:.1f}\nSeconds without: {slow:.1f}\nRatio: {slow / fast:.1f}")
    print(f"Largest weight difference: {max((a - b).abs().max().item() for a, b in pairs):.8f}")
    print(f"Held-out accuracy: {reused.evaluate(test)['accuracy']:.4f}")


if __name__ == "__main__":
    main()
