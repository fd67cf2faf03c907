"""torch.nn's layers and common functions, forward and backward: compiled, beside eager.

    python -m benchmarks.layers [PATTERN]

PATTERN is a regular expression that picks cases by name, such as "attention.*large". Each case is
compiled as one region of a larger model would be: with treadle's rewrites and a Python wrapper.
"""

import re
import statistics
import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn, randint, randn

from benchmarks.race import alternate, heading, row
from treadle.compile.backends import cpu
from treadle.compile.internals import dynamo
from treadle.nested import leaves

SIZES = {"small": 2, "large": 32}  # The `n` of a case, which is most often its batch size.
# A case that only calls torch's kernels ties with eager, up to this noise.
TIE = 0.95


def on(function, *shapes):
    """Return a case whose inputs are normal draws, with `n` before each of these shapes."""
    return lambda n: (function, *(randn(n, *shape) for shape in shapes))


def attention(heads, length, width, shared=1, masked=False, **options):
    def attend(query, key, value, lengths):
        mask = torch.arange(length) < lengths if masked else None
        parts = (each.transpose(1, 2) for each in (query, key, value))
        mixed = F.scaled_dot_product_attention(*parts, mask, enable_gqa=shared > 1, **options)
        return mixed.transpose(1, 2).flatten(2)

    def case(n):
        n = max(n * 64 // length, 1)
        parts = (randn(n, length, count, width) for count in (heads, *[heads // shared] * 2))
        return attend, *parts, randint(1, length + 1, (n, 1, 1, 1))

    return case


def attention_by_hand(query, key, value):
    future = torch.ones(64, 64, dtype=torch.bool).triu(1)
    return F.dropout((query @ key.mT / 6).masked_fill(future, -torch.inf).softmax(3), 0.1) @ value


def rotary(x):
    angles = torch.arange(64.0)[:, None] * 1e4 ** -torch.linspace(0, 1, 16)
    angles, x = torch.cat([angles, angles], 1), x.transpose(1, 2)
    return x * angles.cos() + torch.cat([-x[..., 16:], x[..., :16]], 3) * angles.sin()


def rotary_in_pairs(x):
    angles = torch.arange(64.0)[:, None] * 1e4 ** -torch.linspace(0, 1, 16)
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], 4).flatten(3)


def on_edges(function, *shape):
    return lambda n: (function, randn(64 * n, *shape), *randint(64 * n, (2, 400 * n)))


def pass_messages(x, senders, receivers):
    return torch.zeros_like(x).index_add(0, receivers, x[senders])


def scatter(x, senders, receivers, reduce):
    messages = x.index_select(0, senders)
    places = receivers[:, None].expand_as(messages)
    return torch.zeros_like(x).scatter_reduce(0, places, messages, reduce, include_self=False)


def edge_softmax(x, senders, receivers):
    peaks = scatter(x.detach(), senders, receivers, "amax")
    weights = (x.index_select(0, senders) - peaks.index_select(0, receivers)).exp()
    totals = torch.zeros_like(x).scatter_add(0, receivers[:, None].expand_as(weights), weights)
    return weights / totals.index_select(0, receivers)


def embedding(rows, width, each, kind=nn.Embedding, **options):
    return lambda n: (kind(rows, width, **options), randint(rows, (2 * n, each)))


def classes(rows, count, *rest, **options):
    loss = partial(F.cross_entropy, **options)
    return lambda n: (loss, randn(rows * n, count, *rest), randint(count, (rows * n, *rest)))


def tokens(n):
    """Cross entropy as a language model calls it, with the classes moved to the middle."""
    return lambda x, y: F.cross_entropy(x.mT, y), randn(n, 48, 2_000), randint(2_000, (n, 48))


def with_targets(loss):
    return lambda n: (loss, randn(64 * n, 64), randint(2, (64 * n, 64)))


def between(layer, *shape):
    """Put a layer between pointwise convolutions, which settle its layouts as in a model."""

    def case(n):
        pointwise = getattr(nn, f"Conv{len(shape) - 1}d")
        # Before a norm, a bias's gradient would be rounding error alone.
        first, inputs = pointwise(shape[0], shape[0], 1, bias=False), randn(n, *shape)
        last = pointwise(layer(inputs).shape[1], 16, 1)
        return nn.Sequential(
            first, layer if isinstance(layer, nn.Module) else Call(layer), last
        ), inputs

    return case


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def normalise_channels(x):
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred.square().mean(1, keepdim=True) + 1e-6).sqrt()


def gate(x):
    value, switch = x.chunk(2, 1)
    return value.tanh() * switch.sigmoid()


SIGNAL, IMAGE, VOLUME = (32, 512), (32, 32, 32), (16, 8, 16, 16)
ROWS, HEADS, PAIR = (64, 256), (4, 64, 32), [(64, 64)] * 2
ACTIVATIONS = (
    "relu", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "softplus", "tanh", "sigmoid",
    "logsigmoid", "hardswish", "glu", "erf", "exp", "sin",
)  # fmt: skip
# Each takes `n`, and returns a function or a module, followed by its arguments.
CASES = {
    **{name: on(getattr(F, name, None) or getattr(torch, name), ROWS) for name in ACTIVATIONS},
    "gelu, tanh form": on(partial(F.gelu, approximate="tanh"), ROWS),
    "PReLU": on(nn.PReLU(), ROWS),
    "power": on(lambda x: x.abs() ** 0.3, ROWS),
    "dropout": on(F.dropout, ROWS),
    "randn_like": on(lambda x: x * torch.randn_like(x), ROWS),
    "rand_like": on(lambda x: x * (torch.rand_like(x) > 0.1), ROWS),
    "gumbel_softmax": on(F.gumbel_softmax, (64, 32)),
    "LayerNorm": on(nn.LayerNorm(256), ROWS),
    "LayerNorm, wide": on(nn.LayerNorm(1024), (64, 1024)),
    "LayerNorm, narrow": on(nn.LayerNorm(24), (256, 24)),
    "RMSNorm": on(nn.RMSNorm(256), ROWS),
    "normalize": on(partial(F.normalize, dim=2), ROWS),
    "bias": lambda n: (torch.add, randn(64 * n, 1024), randn(1024)),
    "bias, narrow": lambda n: (torch.add, randn(1024 * n, 10), randn(10)),
    "mean over time": on(lambda x: x.mean(1), ROWS),
    "max over time": on(lambda x: x.max(1).values, ROWS),
    "sum of squares": lambda n: (lambda x: x.square().sum(), randn(200 * n, 32)),
    "std": on(lambda x: x.std(1), ROWS),
    "logsumexp": on(lambda x: x.logsumexp(2), ROWS),
    "softmax": on(nn.Softmax(2), ROWS),
    "softmax, narrow": on(nn.Softmax(2), (1024, 5)),
    "softmax, middle axis": on(nn.Softmax(1), ROWS),
    "cross entropy, 10 classes": classes(64, 10),
    "cross entropy, 32,000 classes": classes(8, 32_000),
    "cross entropy, smoothed": classes(16, 1_000, label_smoothing=0.1),
    "cross entropy, pixels": classes(1, 5, 32, 32),
    "cross entropy, tokens": tokens,
    "mse_loss": on(F.mse_loss, *PAIR),
    "huber_loss": on(F.huber_loss, *PAIR),
    "kl_div": on(lambda x, y: F.kl_div(x.log_softmax(2), y.softmax(2), reduction="sum"), *PAIR),
    "binary cross entropy": with_targets(lambda x, y: F.binary_cross_entropy(x.sigmoid(), y / 1)),
    "binary cross entropy, logits": with_targets(
        lambda x, y: F.binary_cross_entropy_with_logits(x, y / 1)
    ),
    "triplet_margin_loss": on(lambda *x: F.triplet_margin_loss(*x), *[(64, 64)] * 3),
    "cosine_similarity": on(partial(F.cosine_similarity, dim=2), *PAIR),
    "Embedding": embedding(2_000, 128, 32, padding_idx=0),
    "Embedding, width 1": embedding(20_000, 1, 20),
    "Embedding, width 4": embedding(20_000, 4, 20),
    "Embedding, few rows used": embedding(100_000, 32, 1),
    "Embedding, width 4, summed": lambda n: (
        lambda table, i: F.embedding(i, table).sum(1),
        randn(20_000, 4),
        randint(20_000, (32 * n, 20)),
    ),
    "EmbeddingBag": embedding(20_000, 64, 30, nn.EmbeddingBag),
    "gather": lambda n: (lambda x, i: x.gather(1, i), randn(64 * n, 64), randint(64, (64 * n, 8))),
    "index, two axes": lambda n: (
        lambda x, i, j: x[i, j],
        randn(64, 64),
        *randint(64, (2, 512 * n)),
    ),
    "graph, index_add": on_edges(pass_messages, 64),
    "graph, mean": on_edges(partial(scatter, reduce="mean"), 64),
    "graph, max": on_edges(partial(scatter, reduce="amax"), 64),
    "graph, softmax": on_edges(edge_softmax, 4),
    "attention, 32 by 16, dropout": attention(4, 32, 16, dropout_p=0.1),
    "attention, 50 by 24": attention(4, 50, 24),
    "attention, 65 by 32": attention(3, 65, 32),
    "attention, 128 by 32, causal, grouped": attention(4, 128, 32, shared=2, is_causal=True),
    "attention, 128 by 64, mask, dropout": attention(4, 128, 64, masked=True, dropout_p=0.1),
    "attention, 256 by 64, causal": attention(4, 256, 64, is_causal=True),
    "attention, 1,024 by 128, causal": attention(2, 1024, 128, is_causal=True),
    "attention, by hand": on(attention_by_hand, *[HEADS] * 3),
    "rotary": on(rotary, (64, 4, 32)),
    "rotary, in pairs": on(rotary_in_pairs, HEADS),
    "cat": on(lambda *x: torch.cat(x, 2).relu(), ROWS, (64, 3), (64, 40)),
    "stack": on(lambda *x: torch.stack(x, 2).relu(), *PAIR),
    "chunk": on(lambda x: torch.mul(*x.chunk(2, 2)), ROWS),
    "unbind": on(lambda x: sum(x.unbind(1)), (12, 1024)),
    "select in a loop": on(lambda x: sum(x[:, step] for step in range(24)), (24, 512)),
    "select, packed": on(lambda x: x[:, :, 0] * x[:, :, 1] + x[:, :, 2], (64, 3, 96)),
    "roll": on(lambda x: x.roll((3, 3), (1, 2)), (16, 16, 64)),
    "unfold": on(lambda x: x.unfold(2, 16, 8) * 2, (8, 336)),
    "cumsum": on(lambda x: x.cumsum(1), ROWS),
    "sort": on(lambda x: x.sort().values, (64, 64)),
    "topk": on(lambda x: x.topk(2).values, (256, 8)),
    "cdist": lambda n: (torch.cdist, randn(16 * n, 64), randn(256, 64)),
    "cdist, p=1": lambda n: (partial(torch.cdist, p=1), randn(8 * n, 64), randn(64, 64)),
    "einsum": on(partial(torch.einsum, "bihd,bjhd->bhij"), *[(64, 4, 32)] * 2),
    "Bilinear": lambda n: (nn.Bilinear(32, 32, 16), randn(8 * n, 32), randn(8 * n, 32)),
    "Conv1d": between(nn.Conv1d(32, 64, 5, padding=2), *SIGNAL),
    "Conv1d, causal, dilated": between(
        nn.Sequential(nn.ConstantPad1d((16, 0), 0), nn.Conv1d(32, 32, 3, dilation=8)), *SIGNAL
    ),
    "Conv1d, depthwise": between(nn.Conv1d(32, 32, 15, padding=7, groups=32), *SIGNAL),
    "Conv1d, waveform": on(nn.Conv1d(1, 32, 80, 4), (1, 4_000)),
    "ConvTranspose1d": between(nn.ConvTranspose1d(32, 16, 8, 4, 2), *SIGNAL),
    "Conv2d": between(nn.Conv2d(128, 128, 3, padding=1), 128, 16, 16),
    "Conv2d, strided": between(nn.Conv2d(32, 64, 4, 2, 1), *IMAGE),
    "Conv2d, dilated": between(nn.Conv2d(32, 32, 3, padding=4, dilation=4), *IMAGE),
    "Conv2d, grouped": between(nn.Conv2d(32, 32, 3, padding=1, groups=8), *IMAGE),
    "Conv2d, depthwise": between(nn.Conv2d(32, 32, 5, 2, 2, groups=32), *IMAGE),
    "Conv2d, reflected": between(nn.Conv2d(32, 32, 3, 1, 1, padding_mode="reflect"), *IMAGE),
    "Conv2d, shortcut": between(nn.Conv2d(32, 64, 1, 2), *IMAGE),
    "Conv2d, patches": on(nn.Conv2d(3, 96, 4, 4), (3, 64, 64)),
    "Conv2d, stem": on(nn.Conv2d(3, 64, 7, 2, 3), (3, 64, 64)),
    "ConvTranspose2d": between(nn.ConvTranspose2d(64, 32, 2, 2), 64, 16, 16),
    "ConvTranspose2d, to colours": on(nn.ConvTranspose2d(32, 3, 4, 2, 1), IMAGE),
    "Conv3d": between(nn.Conv3d(16, 16, 3, padding=1), *VOLUME),
    "Conv3d, grey": on(nn.Conv3d(1, 16, 3, padding=1), (1, 8, 16, 16)),
    "MaxPool1d": between(nn.MaxPool1d(4), *SIGNAL),
    "MaxPool2d": between(nn.MaxPool2d(2), *IMAGE),
    "MaxPool2d, overlapping": between(nn.MaxPool2d(3, 2, 1), *IMAGE),
    "MaxPool3d": between(nn.MaxPool3d(2), *VOLUME),
    "AvgPool1d": between(nn.AvgPool1d(25, 1, 12), *SIGNAL),
    "AvgPool2d": between(nn.AvgPool2d(2), *IMAGE),
    "AvgPool2d, overlapping": between(nn.AvgPool2d(3, 1, 1), *IMAGE),
    "AvgPool3d": between(nn.AvgPool3d(2), *VOLUME),
    "AdaptiveAvgPool2d": between(nn.AdaptiveAvgPool2d(4), *IMAGE),
    "AdaptiveAvgPool2d, uneven": between(nn.AdaptiveAvgPool2d(7), *IMAGE),
    "AdaptiveMaxPool1d, global": between(nn.AdaptiveMaxPool1d(1), *SIGNAL),
    "max over points": between(lambda x: x.relu().max(2, keepdim=True).values, *SIGNAL),
    "squeeze and excitation": between(lambda x: x * F.adaptive_avg_pool2d(x, 1).sigmoid(), *IMAGE),
    "gated channels": between(gate, *SIGNAL),
    "BatchNorm1d": between(nn.BatchNorm1d(32), *SIGNAL),
    "BatchNorm2d": between(nn.BatchNorm2d(32), *IMAGE),
    "GroupNorm": between(nn.GroupNorm(8, 32), *IMAGE),
    "InstanceNorm2d": between(nn.InstanceNorm2d(32, affine=True), *IMAGE),
    "LayerNorm, channels first": between(normalise_channels, *IMAGE),
    "LocalResponseNorm": between(nn.LocalResponseNorm(5), *IMAGE),
    "Dropout2d": between(nn.Dropout2d(0.1), *IMAGE),
    "PixelShuffle": between(nn.PixelShuffle(2), 64, 16, 16),
    "ChannelShuffle": between(nn.ChannelShuffle(2), *IMAGE),
    "Upsample, nearest": between(nn.Upsample(scale_factor=2), 32, 16, 16),
    "Upsample, bilinear": between(nn.Upsample(scale_factor=2, mode="bilinear"), 32, 16, 16),
    "Unfold": on(nn.Unfold(3, padding=1), (16, 16, 16)),
}


def contenders(function, *arguments):
    """Return a call of the forward and backward passes in eager mode, and one that is compiled."""
    inputs = [each.requires_grad_() for each in arguments if each.is_floating_point()]
    inputs += function.parameters() if isinstance(function, nn.Module) else []
    upstream = torch.randn_like(function(*arguments))
    calls = []

    def passes():
        output = function(*arguments)
        return output.detach(), torch.autograd.grad(output, inputs, upstream)

    def backend(graph, examples):
        compiled = cpu.BACKEND.build(graph, examples, whole=False, tuned=True)
        calls.append(partial(compiled, *examples))  # A step checks its guards once, not per layer.
        return compiled

    torch.compiler.reset()
    with dynamo.dynamo_settings(trace_gradients=True):
        found = torch.compile(passes, backend=backend, fullgraph=True, dynamic=False)()
    torch.manual_seed(0)
    found = leaves(calls[0]())
    torch.manual_seed(0)
    with cpu.BACKEND.matching_draws():
        expected = leaves(passes())
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm(), "It differs from eager."
    return passes, calls[0]


def main(pattern=""):
    heading("Layers, forward and backward", "Eager, µs", "Compiled, µs", "Speed")
    losers = []
    for kind, case in CASES.items():
        for size, n in SIZES.items():
            if re.search(pattern, name := f"{kind} ({size})"):
                times = alternate(contenders(*case(n)), rounds=5, least=0.01)
                eager, compiled = map(statistics.median, times)
                lead = eager / compiled
                row(name, f"{eager * 1e6:,.0f}", f"{compiled * 1e6:,.0f}", f"{lead:.2f}x")
                losers += [name] if lead < TIE else []
    print(f"\nSlower than eager: {'; '.join(losers) or 'none'}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
