"""Train a small character-level transformer by steps, with gradient accumulation and clipping.

    python examples/shakespeare.py tinyshakespeare.txt

The last tenth of the text is scored once, at the end, in bits per character.
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import treadle as td

CONTEXT = 32
WIDTH = 128
HEADS = 4
LAYERS = 2
IGNORED = -100


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.from_heads = nn.Linear(WIDTH, WIDTH, bias=False)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.ReLU(), nn.Linear(3 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = self.to_heads(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class CharacterModel(nn.Module):
    def __init__(self, characters):
        super().__init__()
        self.embedding = nn.Embedding(characters, WIDTH)
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*[Block() for _ in range(LAYERS)])
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, characters))
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, text):
        return self.head(self.blocks(self.embedding(text) + self.positions))


def next_character_loss(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten(), ignore_index=IGNORED)


def training_windows(text):
    """Return a window at every fifth character, with the characters that follow as its target."""
    windows = text.unfold(0, CONTEXT + 1, 5)
    return windows[:, :-1], windows[:, 1:]


def scoring_windows(text, first):
    """Return windows to score each character from `first` on once, after half a window or more."""
    half = CONTEXT // 2
    padding = torch.full(((first - len(text)) % half,), IGNORED)
    windows = torch.cat([text[first - half - 1 :], padding]).unfold(0, CONTEXT + 1, half)
    target = windows[:, 1:].clone()
    target[:, :half] = IGNORED
    return windows[:, :-1].clamp(min=0), target


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path, help="a text file")
    parser.add_argument("--steps", type=int, default=1800, help="updates to make")
    arguments = parser.parse_args()

    characters, text = torch.tensor(list(arguments.path.read_bytes())).unique(return_inverse=True)
    held_out, test = len(text) * 88 // 100, len(text) * 9 // 10

    torch.manual_seed(0)
    trainer = td.Trainer(
        CharacterModel(len(characters)),
        # The loss is a mean over the characters that count, not over the windows.
        td.Supervised(next_character_loss, weight=lambda _, target: (target != IGNORED).sum()),
        optimizer=td.Optimizer(
            "adamw", betas=(0.9, 0.99), weight_decay=0.1, decay_norms_and_biases=False
        ),
        lr=4e-3,
        accumulate=2,
        clip=1.0,
        compile=False,  # Matrix products take most of the time, and this run is short.
        seed=0,
    )
    trainer.fit(
        training_windows(text[:held_out]),
        scoring_windows(text[:test], held_out),
        steps=arguments.steps,
        batch_size=24,
        schedule=td.WarmupStableDecay(warmup=0.05, decay=0.6),
        valid_every=300,
    )
    nats = trainer.evaluate(scoring_windows(text, test))["loss"]
    print(f"last tenth: {nats / math.log(2):.3f} bits per character")


if __name__ == "__main__":
    main()
