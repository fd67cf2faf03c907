"""The forms that the same samples can take: a batch's layout, and what the batches come from."""

import jobs
import torch
from torch.utils import data
from torch.utils._pytree import tree_map

import treadle as td


def take(values, rows):
    return tree_map(lambda tensor: tensor[rows].clone(), values)


def ragged(x):
    """Return a sequence for each row, of a length of its own, whose mean is the row."""
    return [row.repeat(1 + int(10 * row[0].abs()) % 5, 1) for row in x]


class Graphs:
    """A batch as graph libraries make it: only `len` says how many samples it holds."""

    def __init__(self, x, y=None):
        nodes = ragged(x)
        self.nodes, self.sizes, self.y = torch.cat(nodes), [len(each) for each in nodes], y

    def __len__(self):
        return len(self.sizes)

    def to(self, *arguments, **options):
        return self


def dense(x, rest=None):
    """Return the rows that a model's inputs stand for."""
    if isinstance(x, Graphs):
        x = x.nodes.split(x.sizes)
    if not isinstance(x, torch.Tensor):
        x = torch.stack([each.mean(0) for each in x])
    return x if rest is None else torch.cat([x, rest], 1)


# How to make a batch from `x` and `y`, and how a task gets them back.
LAYOUTS = {
    "pair": (lambda x, y: (x, y), lambda b: b),
    "triple": (lambda x, y: (x[..., :1], x[..., 1:], y), lambda b: (dense(*b[:2]), b[2])),
    "keywords": (lambda x, y: ({"x": x}, y), lambda b: (b[0]["x"], b[1])),
    "dict": (lambda x, y: {"x": x, "labels": y}, lambda b: (b["x"], b["labels"])),
    "ragged": (lambda x, y: {"x": ragged(x), "labels": y}, lambda b: (b["x"], b["labels"])),
    "graphs": (lambda x, y: (Graphs(x), y), lambda b: b),
    "object": (Graphs, lambda b: (b, b.y)),
    "detection": (
        lambda x, y: (ragged(x), [{"y": take(y, row)} for row in range(len(x))]),
        lambda b: (b[0], data.default_collate(b[1])["y"]),
    ),
}


def order(source, rows, epoch):
    """Return the samples of an epoch, in the order in which they come."""
    if source != "shuffled_loader" or epoch == 0:
        return torch.arange(rows)
    return torch.randperm(rows, generator=torch.Generator().manual_seed(epoch))


class Shuffler(data.Sampler):
    def __init__(self, rows):
        self.rows, self.epoch = rows, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.rows

    def __iter__(self):
        return iter(order("shuffled_loader", self.rows, self.epoch).tolist())


class Samples(data.Dataset):
    def __init__(self, x, y, pack=lambda x, y: (x, y)):
        self.x, self.y, self.pack = x, y, pack

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.pack(*take((self.x, self.y), row))


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[row] for row in range(len(self.samples)))


UNBATCHED = ("tensors", "arrays", "dataset", "stream", "collated")
BATCHED = ("loader", "tensor_loader", "shuffled_loader", "distributed_loader", "list")


def present(source, layout, x, y, size):
    """Return the data for `fit` or `evaluate`, and the options that give batches of `size`."""
    pack, samples = LAYOUTS[layout][0], Samples(x, y)

    def collate(some):
        return pack(*data.default_collate(some))

    def loader(size=size, sampler=None):
        return data.DataLoader(samples, size, sampler=sampler, collate_fn=collate)

    made = {
        "tensors": lambda: pack(x, y),
        "arrays": lambda: tree_map(torch.Tensor.numpy, pack(x, y)),
        "dataset": lambda: Samples(x, y, pack),
        "stream": lambda: Stream(Samples(x, y, pack)),
        "collated": lambda: td.Batches(samples, collate=collate),
        "loader": loader,
        "tensor_loader": lambda: data.DataLoader(data.TensorDataset(*pack(x, y)), size),
        "shuffled_loader": lambda: loader(sampler=Shuffler(len(x))),
        "distributed_loader": lambda: loader(
            size // jobs.place()[1], data.DistributedSampler(samples, shuffle=False)
        ),
        "list": lambda: list(loader()),
    }[source]()
    return made, {"batch_size": size} if source in UNBATCHED else {}
