"""Train a GAN on a ring of points, and compare it with a hand-written two-optimizer loop."""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import nn

import treadle as td

BATCH_SIZE = 128
BETAS = (0.5, 0.999)
GENERATOR_EVERY = 2


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs)
    )


def discriminator_loss(model, batch):
    real, noise = batch
    fake = model.generator(noise).detach()
    return (F.softplus(-model.discriminator(real)) + F.softplus(model.discriminator(fake))).mean()


def generator_loss(model, batch):
    _, noise = batch
    return F.softplus(-model.discriminator(model.generator(noise))).mean()


def with_treadle(model, data):
    task = td.Phases(
        discriminator=td.Phase(discriminator_loss, "discriminator", lr=2e-3),
        generator=td.Phase(generator_loss, "generator", lr=1e-3, every=GENERATOR_EVERY),
    )
    trainer = td.Trainer(model, task=task, optimizer=td.Optimizer("adam", betas=BETAS))
    trainer.fit(data, batch_size=BATCH_SIZE, shuffle=False)


def by_hand(model, data):
    discriminator = torch.optim.Adam(model.discriminator.parameters(), 2e-3, BETAS)
    generator = torch.optim.Adam(model.generator.parameters(), 1e-3, BETAS)
    for step, batch in enumerate(zip(*(part.split(BATCH_SIZE) for part in data), strict=True)):
        discriminator.zero_grad()
        discriminator_loss(model, batch).backward()
        discriminator.step()
        if step % GENERATOR_EVERY == 0:
            generator.zero_grad()
            generator_loss(model, batch).backward()
            generator.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    count = parser.parse_args().steps * BATCH_SIZE

    # The noise is part of the data, so that both loops see the same. Float64, since in float32
    # Adam amplifies the rounding of any two implementations.
    torch.manual_seed(0)
    ring = 2 * F.normalize(torch.randn(count, 2)) + 0.05 * torch.randn(count, 2)
    data = ring.double(), torch.randn(count, 4).double()
    model = nn.ModuleDict({"generator": network(4, 2), "discriminator": network(2, 1)}).double()
    reference = copy.deepcopy(model)

    with_treadle(model, data)
    by_hand(reference, data)
    model.cpu()
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    radius = model.generator(data[1][:10_000]).norm(dim=1).mean().item()
    print(f"Mean radius of generated points: {radius:.2f} (the ring's is 2)")
    print(f"Largest difference: {max((a - b).abs().max().item() for a, b in pairs):.1e}")


if __name__ == "__main__":
    main()
