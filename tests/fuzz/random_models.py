"""Seeded random models: torch.nn's layers with unusual arguments, indexing, writes, Python state.

A model is a chain of blocks, and takes features and integer ids. Each maker of a block gets a
`random.Random` and the number of channels. A block that eager torch refuses is drawn again.
"""

import copy
import math
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

IDS, MOST_ROWS, MOST_CALLS = 6, 24, 16
MAKERS = []


class Block(nn.Module):
    """Calls `run(self, x, ids)`. Keywords become modules, parameters, buffers or attributes."""

    def __init__(self, name, run, **parts):
        super().__init__()
        self.name, self.run = name, run
        for key, part in parts.items():
            is_buffer = type(part) is torch.Tensor
            (self.register_buffer if is_buffer else self.__setattr__)(key, part)

    def forward(self, x, ids):
        return self.run(self, x, ids)


def maker(*ranks):
    """Register a maker of blocks whose input has one of these numbers of spatial dimensions."""
    return lambda make: MAKERS.append((make, ranks)) or make


def layer(module, run=lambda self, x, ids: self.layer(x)):
    return Block(" ".join(repr(module).split())[:160], run, layer=module)


def named(r, options, **parts):
    name = r.choice(sorted(options))
    return Block(name, options[name], **parts)


def parameter(*shape):
    return nn.Parameter(torch.randn(shape) / 2)


def coin(r):
    return r.random() < 0.5


def last(module):
    """Apply a layer to channels that come last."""
    return layer(module, lambda self, x, ids: self.layer(x.movedim(1, -1)).movedim(-1, 1))


@maker(0, 0, 1, 2)
def linear(r, channels, rank):
    module = nn.Linear(channels, r.choice([1, 2, 3, 7, 16, 17, 32]), bias=coin(r))
    wrap = r.choice([None] * 4 + [parametrizations.weight_norm, parametrizations.spectral_norm])
    return last(wrap(module) if wrap else module)


@maker(1, 1, 2, 2, 2, 3)
def convolution(r, channels, rank):
    groups = r.choice([1, 1, channels])
    options = {
        "kernel_size": [r.randint(1, 3) for _ in range(rank)],
        "stride": r.choice([1, 1, 2]),
        "dilation": r.choice([1, 1, 2]),
        "groups": groups,
        "bias": coin(r),
    }
    kind = r.choice(["Conv", "Conv", "ConvTranspose"])
    if kind == "Conv":
        options["padding"] = r.choice([0, 1, 2, "same"])
        options["padding_mode"] = r.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    else:
        options |= {"padding": r.randint(0, 1), "output_padding": r.randint(0, 1)}
    return layer(getattr(nn, f"{kind}{rank}d")(channels, groups * r.choice([1, 2, 5]), **options))


@maker(0, 1, 2, 3)
def normalisation(r, channels, rank):
    affine, tracked = coin(r), r.random() < 0.7
    options = {"affine": affine, "track_running_stats": tracked, "eps": r.choice([1e-5, 1e-2])}
    batch, instance = (getattr(nn, f"{kind}Norm{rank or 1}d") for kind in ("Batch", "Instance"))
    return r.choice([
        lambda: layer(batch(channels, momentum=r.choice([0.1, 0.9, None]), **options)),
        lambda: layer(batch(channels, **options)),
        lambda: layer(instance(channels, **options)),
        lambda: layer(nn.GroupNorm(r.choice([1, 2, channels]), channels, 1e-2, affine)),
        lambda: layer(nn.LocalResponseNorm(r.randint(1, 3), alpha=0.1)),
        lambda: last(nn.LayerNorm(channels, 1e-2, affine, bias=coin(r))),
        lambda: last(nn.RMSNorm(channels, 1e-2, affine)),
    ])()  # fmt: skip


@maker(0, 1, 2)
def activation(r, channels, rank):
    inplace = coin(r)
    module = r.choice([
        nn.ReLU(inplace), nn.LeakyReLU(0.3, inplace), nn.ELU(0.5, inplace), nn.SiLU(inplace),
        nn.GELU(), nn.GELU("tanh"), nn.Mish(inplace), nn.Hardswish(inplace), nn.CELU(2.0),
        nn.Hardtanh(-0.5, 0.7, inplace), nn.Softplus(3, 2), nn.Softshrink(0.2), nn.SELU(inplace),
        nn.PReLU(r.choice([1, channels])), nn.GLU(1), nn.LogSigmoid(), nn.Tanhshrink(),
        nn.Softmax(r.randint(0, rank + 1)), nn.LogSoftmax(-1), nn.Threshold(0.1, -1.0, inplace),
    ])  # fmt: skip
    return layer(module, lambda self, x, ids: self.layer(x * 1.5))


@maker(1, 2, 2, 3)
def pooling(r, channels, rank):
    size, stride, padding = r.randint(1, 3), r.choice([None, None, 1, 2]), r.choice([0, 0, 1])
    kind, arguments = r.choice([
        ("MaxPool", (size, stride, padding, r.choice([1, 1, 2]), False, coin(r))),
        ("MaxPool", (2,)),
        ("AvgPool", (size, stride, padding, coin(r), coin(r))),
        ("AdaptiveAvgPool", (size,)),
        ("AdaptiveMaxPool", (size,)),
    ])  # fmt: skip
    return layer(getattr(nn, f"{kind}{rank}d")(*arguments))


@maker(1, 2, 2)
def resampling(r, channels, rank):
    sides = [r.randint(-1, 2) for _ in range(2 * rank)]
    mode = r.choice(["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "area"])
    corners = coin(r) if mode.endswith(("linear", "cubic")) else None
    pad = getattr(nn, f"{r.choice(['Reflection', 'Replication', 'Circular', 'Zero'])}Pad{rank}d")
    return layer(r.choice([
        pad(sides), nn.Upsample(None, r.choice([0.7, 1.5, 2]), mode, corners), nn.PixelUnshuffle(2),
        nn.Upsample(None, 2, mode, corners), nn.Unfold(2, padding=r.randint(0, 1)),
    ]))  # fmt: skip


@maker(1, 1)
def attention(r, channels, rank):
    heads = r.choice([count for count in (1, 2, 4) if channels % count == 0])
    dropout, first, causal = r.choice([0, 0, 0, 0.2]), coin(r), coin(r)

    def run(self, x, ids):
        tokens = x.permute(0, 2, 1) if first else x.permute(2, 0, 1)
        mask = torch.ones(x.shape[2], x.shape[2], dtype=torch.bool).triu(1) if causal else None
        if isinstance(self.layer, nn.MultiheadAttention):
            mixed = self.layer(tokens, tokens, tokens, attn_mask=mask, need_weights=causal)[0]
        else:
            mixed = self.layer(tokens, mask)
        return mixed.permute(0, 2, 1) if first else mixed.permute(1, 2, 0)

    if coin(r):
        module = nn.MultiheadAttention(channels, heads, dropout, *(coin(r) for _ in "abc"))
        module.batch_first = first
    else:
        activation = r.choice(["relu", "gelu"])
        module = nn.TransformerEncoderLayer(channels, heads, 8, dropout, activation, 1e-2, first)
        module.norm_first = coin(r)
    block = layer(module, run)
    block.unrepeatable = dropout > 0  # Its masks cannot be seen from outside.
    return block


@maker(0)
def cell(r, channels, rank):
    if coin(r):
        return layer(r.choice([nn.GRUCell, nn.RNNCell])(channels, 5, bias=coin(r)))
    return layer(nn.Bilinear(channels, channels, 3), lambda self, x, ids: self.layer(x, x.cos()))


@maker(0, 0)
def embedding(r, channels, rank):
    options = {
        "padding_idx": r.choice([None, 0, -1]),
        "max_norm": r.choice([None, None, 1.0]),
        "scale_grad_by_freq": r.random() < 0.2,
    }
    width = r.choice([1, channels])
    if r.random() < 0.3:
        bag = nn.EmbeddingBag(IDS, width, mode=r.choice(["sum", "mean", "max"]), **options)
        return layer(bag, lambda self, x, ids: x + self.layer(ids))
    table = nn.Embedding(IDS, width, **options)
    return layer(table, lambda self, x, ids: x + self.layer(ids).mean(1))


@maker(0, 0, 0)
def indexing(r, channels, rank):
    def column(x, ids):
        return ids % x.shape[1]

    options = {
        "table[i]": lambda s, x, i: x * s.table[i[:, 0], 0],
        "table[i, i]": lambda s, x, i: x + s.table[i, i].sum(1),
        "table[:, -i]": lambda s, x, i: x + s.table[:, -i[:, 1]].mean(0),
        "index_select": lambda s, x, i: x + s.table.index_select(1, i[:, 0]).sum(0),
        "take": lambda s, x, i: x + s.table.take(i).sum(1, keepdim=True),
        "gather": lambda s, x, i: x.gather(1, column(x, i)),
        "scatter_add": lambda s, x, i: x.scatter_add(1, column(x, i), s.table[i, 0, 0]),
        "scatter": lambda s, x, i: x.scatter(1, column(x, i)[:, :1], 0.5),
        "amax": lambda s, x, i: x.scatter_reduce(1, column(x, i), s.table[i, 1, 0], "amax"),
        "index_add": lambda s, x, i: s.table[0].index_add(0, i[:, 0], x, alpha=0.3)[i[:, 1]],
        "index_put": lambda s, x, i: s.table[0].index_put((i[:, 0],), x, True)[i[:, 2]],
        "one_hot": lambda s, x, i: x + F.one_hot(i[:, 0], IDS).to(x.dtype) @ s.table[1],
        "rows": lambda s, x, i: x[i[:, 0] % len(x)] + x,
        "mask": lambda s, x, i: x + x[i[:, 0] > 1].sum(0),
    }
    return named(r, options, table=parameter(IDS, IDS, channels))


@maker(0, 1, 2)
def rearranging(r, channels, rank):
    options = {
        "flip, roll": lambda s, x, i: x.flip(1) + x.roll(1, -1),
        "strided": lambda s, x, i: torch.cat([x[:, ::2], x[:, 1:].clone().sin()], 1),
        "cumsum": lambda s, x, i: x.cumsum(-1) / x.shape[-1],
        "logcumsumexp": lambda s, x, i: x.logcumsumexp(1),
        "sort": lambda s, x, i: x.sort(dim=1, stable=True).values,
        "transpose": lambda s, x, i: x.transpose(1, -1).contiguous(),
        "channels last": lambda s, x, i: x.contiguous(memory_format=torch.channels_last),
        "moments": lambda s, x, i: (x - x.mean(0)) / (x.var(1, keepdim=True, correction=0) + 1),
        "detach": lambda s, x, i: x + (x.sin() - x).detach(),
        "repeat": lambda s, x, i: x.repeat_interleave(2, 1)[:, 1:],
        "unfold": lambda s, x, i: x.unfold(1, 2, 1).prod(-1),
        "gram": lambda s, x, i: (x.flatten(1) @ x.flatten(1).T).softmax(1) @ x.flatten(1),
    }
    return named(r, options)


@maker(0, 1, 2)
def in_place(r, channels, rank):
    def assign(self, y, ids):
        y[:, 0] = y[:, -1].clone().sin()

    def add_to_slice(self, y, ids):
        y[1:, ::2] += self.shift

    def assign_by_mask(self, y, ids):
        y[y > 0.5] = 0.25

    writes = [
        assign, add_to_slice, assign_by_mask,
        lambda self, y, ids: y.transpose(0, 1)[0].mul_(0.5),
        lambda self, y, ids: y.data.clamp_(-0.5, 0.5),
        lambda self, y, ids: y.detach().mul_(0.5),
        lambda self, y, ids: y.index_fill_(1, ids[0, :1] % y.shape[1], 0.1),
        lambda self, y, ids: y.masked_fill_(y < -0.3, 0).add_(self.shift),
    ]  # fmt: skip
    at = r.randrange(len(writes))

    def run(self, x, ids):
        writes[at](self, y := x + 0.1, ids)
        return y

    return Block(f"in place {at}", run, shift=parameter())


@maker(0, 0, 0)
def state(r, channels, rank):
    def max_norm(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.6)

    def clip_weight(self, x):
        self.weight.data.clamp_(-0.4, 0.4)

    def decay_weight(self, x):
        with torch.no_grad():
            self.weight[0].mul_(0.9)

    def update_buffer(self, x):
        self.mean.lerp_(x.detach().mean(0).to(self.mean.dtype), 0.3)

    def rebind_buffer(self, x):
        self.mean = 0.7 * self.mean + 0.3 * x.detach().mean(0)

    def rebind_buffer_data(self, x):
        self.mean.data = self.mean.data.roll(1) + x.data[0]

    def warm_up(self, x):
        self.calls += 1
        self.scale = min(1.0, self.calls / 5)

    def anneal(self, x):
        self.scale *= 0.9

    def alternate(self, x):
        self.flag = not self.flag
        self.scale = 0.5 if self.flag else 1.0

    def remember(self, x):
        self.notes["last"] = x.detach().mean()

    def collect(self, x):
        self.seen.append(len(x))

    writes = [max_norm, clip_weight, decay_weight, update_buffer, rebind_buffer, rebind_buffer_data]
    write = r.choice([*writes, warm_up, anneal, alternate, remember, collect])

    def run(self, x, ids):
        earlier = self.notes.get("last", 0)
        if self.training:
            write(self, x)
        return (x - self.mean) @ self.weight * self.scale + earlier

    python = {"calls": 0, "scale": 1.0, "flag": False, "notes": {}, "seen": []}
    weight = nn.Parameter(torch.randn(channels, 4) / math.sqrt(channels))
    return Block(write.__name__, run, weight=weight, mean=torch.zeros(channels), **python)


class Noise(nn.Module):
    """Records its random draws in a buffer. With `replaying` set, it reuses those instead."""

    def __init__(self, kind, rate, shape):
        super().__init__()
        self.name, self.kind, self.rate, self.replaying = f"{kind} {rate}", kind, rate, False
        self.register_buffer("draws", torch.zeros(MOST_CALLS, MOST_ROWS, *shape))
        self.register_buffer("call", torch.zeros(1, dtype=torch.int64))

    def forward(self, x, ids):
        if not self.training:
            return x
        x, drops = x.tanh() + 2, "dropout" in self.kind  # No zeros, so the mask can be read off.
        if self.replaying:
            draw = self.draws[self.call[0], : len(x)].to(x.dtype, copy=True)
            y = x * draw / (1 - self.rate) if drops else x + self.rate * draw
        elif drops:
            y = getattr(F, self.kind)(x, self.rate)
            draw = y != 0
        else:
            draw = getattr(torch, self.kind)(x)
            y = x + self.rate * draw
        self.draws[self.call, : len(x)] = draw.to(self.draws.dtype)
        self.call += 1
        return y - 2

    def is_fair(self, rows):
        """Return whether the draws for the first rows are fresh, and have their proper mean."""
        draws = self.draws[: self.call[0], :rows]
        mean = {"randn_like": 0, "rand_like": 0.5}.get(self.kind, 1 - self.rate)
        count = math.prod(draws.shape[:3] if self.kind.endswith("d") else draws.shape)
        deviation = math.sqrt((mean * (1 - mean) or 1) / count)
        stuck = count > 500 and torch.equal(draws[-1], draws[-2]) and torch.equal(*draws[-3:-1])
        return abs(draws.mean() - mean) < 6 * deviation and not stuck


@maker(0, 1, 2)
def noise(r, channels, rank):
    kinds = ["dropout"] * 3 + ["randn_like", "rand_like"] + [f"dropout{rank}d"] * (rank > 0)
    kind, rate = r.choice(kinds), r.choice([0.1, 0.5])
    return lambda shape: Noise(kind, rate, shape)


def with_rank(x, rank):
    """Reshape to `(batch, channels)` and `rank` more dimensions."""
    while x.ndim > rank + 2:
        x = x.flatten(-2) if x.ndim > 3 or x[0].numel() <= 48 else x.mean(-1)
    while x.ndim < rank + 2:
        factor = next(size for size in (4, 3, 2, 1) if x.shape[-1] % size == 0)
        x = x.unflatten(-1, (-1, factor))
    return x


class Chain(nn.Module):
    def __init__(self, stem, blocks, ranks, head, wide):
        super().__init__()
        self.stem, self.blocks, self.ranks, self.head = stem, nn.ModuleList(blocks), ranks, head
        # One tensor this large takes the graph off the path for small ones, and onto threads.
        self.register_buffer("wide", torch.randn(2**15 + 1) if wide else None)

    def forward(self, x, ids):
        x = self.stem(x)
        for block, rank in zip(self.blocks, self.ranks, strict=True):
            x = block(with_rank(x, rank), ids)
        x = self.head(x.flatten(1).tanh())
        return x if self.wide is None else x + (self.wide * x.mean()).sin().mean()


def draw_model(r):
    """Return a model with 3 outputs, and the shape of one sample's features."""
    rank = r.choice([0, 1, 1, 2, 2])
    shape = (r.choice([1, 2, 4, 6, 16]), *(r.choice([4, 5, 6, 8]) for _ in range(rank)))
    stem = nn.Linear(shape[-1], shape[-1]) if r.random() < 0.7 else nn.Identity()
    x, ids = torch.randn(4, *shape), torch.randint(IDS, (4, 3))
    blocks, ranks, length = [], [], r.randint(2, 4)
    while len(blocks) < length:
        make, rank = r.choice([(make, rank) for make, ranks in MAKERS for rank in ranks])
        given = with_rank(x, rank).requires_grad_()
        try:
            with warnings.catch_warnings(action="ignore"):
                block = make(r, given.shape[1], rank)
                block = block if isinstance(block, nn.Module) else block(given.shape[1:])
                output = copy.deepcopy(block)(given.clone(), ids)
                output.sum().backward()
        except (RuntimeError, ValueError, IndexError, AssertionError, NotImplementedError):
            continue
        if len(output) == len(x) and 0 < output[0].numel() <= 1024 and output.isfinite().all():
            x = output.detach()
            blocks.append(block)
            ranks.append(rank)
    return Chain(stem, blocks, ranks, nn.Linear(x[0].numel(), 3), r.random() < 0.35), shape
