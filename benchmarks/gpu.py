"""The races on a GPU: the three workloads in fp32, and a ResNet-18 and a small GPT in bf16."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.contenders import compiled_model, tuned_loop, with_lightning, with_treadle
from benchmarks.everyday import Residual
from benchmarks.race import ROUNDS, race
from benchmarks.workloads import BATCH_SIZE, WORKLOADS, Workload, classes, series

VOCABULARY, CONTEXT = 8_192, 256


def resnet18():
    layers = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU()]
    layers += [nn.MaxPool2d(3, 2, 1), Residual(64, 64, 1), Residual(64, 64, 1)]
    for width in (128, 256, 512):
        layers += [Residual(width // 2, width, 2), Residual(width, width, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))


class GPT(nn.Module):
    def __init__(self, width=384, heads=6, depth=6):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.position = nn.Parameter(0.02 * torch.randn(CONTEXT, width))
        layer = nn.TransformerEncoderLayer(
            width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(layer, depth, nn.LayerNorm(width), False)
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens):
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        x = self.embed(tokens) + self.position[:length]
        return self.head(self.blocks(x, mask, is_causal=True))


def next_token_loss(scores, targets):
    return F.cross_entropy(scores.flatten(0, 1), targets.flatten())


def images(rows, side=224):
    return torch.randn(rows, 3, side, side), torch.randint(1000, (rows,))


def text(rows, length=CONTEXT):
    tokens = torch.randint(VOCABULARY, (rows, length + 1))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


# Each with its precision and its target. An epoch is long enough to hide the wait at its end.
RACES = {
    "mlp": (WORKLOADS["mlp"], "fp32", 2),
    "cnn": (replace(WORKLOADS["cnn"], data=partial(classes, (1, 28, 28), 10, 32_000)), "fp32", 2),
    "transformer": (replace(WORKLOADS["transformer"], data=partial(series, 12_800)), "fp32", 2),
    "ResNet-18": (Workload(resnet18, F.cross_entropy, partial(images, 30 * BATCH_SIZE)), "bf16", 1),
    "GPT": (Workload(GPT, next_token_loss, partial(text, 50 * BATCH_SIZE)), "bf16", 1),
}
CONTENDERS = {
    "tuned loop": tuned_loop,
    "treadle, compiled": partial(with_treadle, compile=True),
    "treadle, eager": partial(with_treadle, compile=False),
    'torch.compile(model, mode="reduce-overhead")': partial(compiled_model, mode="reduce-overhead"),
    "Lightning": with_lightning,
}


def main(device="cuda", races=RACES, rounds=ROUNDS):
    if device == "cuda" and not torch.cuda.is_available():
        print("\ngpu is skipped: there is no GPU.")
        return
    where = torch.cuda.get_device_name() if device == "cuda" else device
    for name, (workload, precision, target) in races.items():
        contenders = {
            label: partial(contender, device=device, precision=precision)
            for label, contender in CONTENDERS.items()
        }
        race(f"{name} in {precision} on {where}", workload, contenders, rounds, target)
