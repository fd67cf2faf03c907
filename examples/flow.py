"""Fit a normalising flow to a curved density whose entropy is known."""

import argparse
import math

import torch
from torch import nn

import treadle as td

# A bend keeps volumes, so the entropy is that of the two normal draws before it.
SPREADS = torch.tensor([3.0, 0.5])
ENTROPY = math.log(2 * math.pi * math.e) + SPREADS.log().sum().item()


def sample(count):
    first, second = (torch.randn(count, 2) * SPREADS).unbind(1)
    return torch.stack([first + 20, second + 0.3 * first**2 - 5], 1)


class ActNorm(nn.Module):
    """A shift and a scale, which start where they standardise the data."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(2))
        self.log_scale = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return x * self.log_scale.exp() + self.shift, self.log_scale.sum()


class Coupling(nn.Module):
    """Moves one coordinate by a function of the other, and swaps the two."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, 2))
        nn.init.zeros_(self.net[-1].weight)
        nn.init.zeros_(self.net[-1].bias)

    def forward(self, x):
        kept, moved = x.unbind(1)
        shift, log_scale = self.net(kept[:, None]).unbind(1)
        log_scale = log_scale.tanh()
        return torch.stack([moved * log_scale.exp() + shift, kept], 1), log_scale


class Flow(nn.ModuleDict):
    def __init__(self, depth=3):
        super().__init__()
        for index in range(depth):
            self[f"norm{index}"], self[f"coupling{index}"] = ActNorm(), Coupling()

    def forward(self, x):
        log_det = {}
        for name, layer in self.items():
            x, log_det[name] = layer(x)
        return x, log_det


def initialise(flow, batches):
    x = next(iter(batches))
    for layer in flow.values():
        if isinstance(layer, ActNorm):
            layer.log_scale.copy_(-x.std(0).log())
            layer.shift.copy_(-x.mean(0) / x.std(0))
        x, _ = layer(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    epochs = parser.parse_args().epochs

    torch.manual_seed(0)
    task = td.Likelihood(prepare=initialise)
    trainer = td.Trainer(Flow(), task=task, optimizer="adam", lr=0.02, clip=5.0, seed=0)
    trainer.fit_one_cycle(sample(20_000), sample(2_000), epochs=epochs, batch_size=256)
    results = trainer.evaluate(sample(200_000), batch_size=20_000, stage="test")
    print(f"Entropy: {ENTROPY:.4f} nats")
    print(f"Negative log-likelihood: {results['loss']:.4f} nats")
    print(f"Bits per dimension: {results['bits_per_dim']:.4f}")
    print(f"Gap: {results['loss'] - ENTROPY:.4f} nats")


if __name__ == "__main__":
    main()
