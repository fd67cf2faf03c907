"""Peak memory of each FSDP rank through a fit, a save and a resume, against the whole state.

    python benchmarks/sharded_memory.py [--ranks 3] [--layers 12]

The model is a transformer on the meta device, of 100M parameters by default. The whole state is its
weights, gradients and Adam's two moments. Memory is the peak resident size (Linux only), less that
of the process once it has imported torch and treadle.
"""

import argparse
import re
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import treadle as td

WIDTH, VOCABULARY, LENGTH = 768, 10_000, 32
TARGET = 0.6


def build(layers: int) -> nn.Module:
    with torch.device("meta"):
        blocks = [
            nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0.0, batch_first=True)
            for _ in range(layers)
        ]
        return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))


def loss(scores: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(scores.flatten(0, 1), tokens.flatten())


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10


def train(folder: Path, layers: int, steps: int) -> dict[str, float]:
    """Return this rank's peak so far after each stage."""
    bare, peaks = megabytes("VmRSS"), {}
    run = td.Run(folder / "run", resume=True, save_every=2)
    trainer = td.Trainer(build(layers), loss, parallel="fsdp", device="cpu", seed=0, run=run)
    peaks["initialised"] = megabytes("VmHWM") - bare
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(VOCABULARY, (48, LENGTH), generator=generator)
    trainer.fit((tokens, tokens), steps=steps, batch_size=6, progress=False)
    peaks["resumed, fitted" if trainer.resumed else "fitted"] = megabytes("VmHWM") - bare
    trainer.save(folder / "saved")
    peaks["saved"] = megabytes("VmHWM") - bare
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--layers", type=int, default=12)
    options = parser.parse_args()
    count = sum(parameter.numel() for parameter in build(options.layers).parameters())
    whole, highest = 16 * count / 2**20, 0.0
    print(f"{count / 1e6:.0f}M parameters, {whole:,.0f} MB of state, {options.ranks} ranks")
    with tempfile.TemporaryDirectory() as folder:
        for steps in (3, 6):
            ranks = td.launch(train, options.ranks, Path(folder), options.layers, steps)
            for stage in ranks[0]:
                peak = max(rank[stage] for rank in ranks)
                highest = max(highest, peak)
                print(f"{stage:>16}: {peak:,.0f} MB ({peak / whole:.2f}x)")
    if highest > TARGET * whole:
        raise SystemExit(f"A rank took more than {TARGET}x the whole state.")


if __name__ == "__main__":
    main()
