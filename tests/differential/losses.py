"""Losses as people write them, filed by what they are in mathematics and by their target."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

# Means over the samples, sums, and means over a count of their own can be put together from
# the losses of a batch's parts. The other kinds cannot: "late" ones only from the second epoch.
SPLITTING = ("mean", "sum", "masked")
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)
OUTPUT_SHAPES = {"positive": (1,), "survival": (1,), "tokens": (3, 3), "padded": (3, 3)}
# Rows that a masked loss finds fully labelled or unlabelled, so that one part says little.
GAPS = {
    "uneven": (slice(0), True),
    "full_at_first": (slice(8), True),
    "empty_at_first": (slice(4), False),
    "empty_later": (slice(12, 16), False),
}


def targets(rows, gaps):
    """Return each kind of target. The parts of a batch differ in scale, classes and counts."""
    row = torch.arange(rows)
    values = torch.randn(rows, 3, dtype=torch.float64) * (0.5 + row[:, None] % 8 / 5)
    counts = torch.tensor([1, 1, 1, 2, 2, 3, 3, 3])
    mask, other = (torch.arange(3) < each[row % 8, None] for each in (counts, counts.flip(0)))
    where, labelled = GAPS[gaps]
    mask[where] = labelled
    return {
        "values": values,
        "positive": values[:, 0].abs() + 0.5,
        "binary": (values > 0).double(),
        "soft": values.softmax(1),
        "classes": torch.tensor([0, 0, 1, 0, 2, 1, 2, 2, 1, 0, 1])[row % 11],
        "tokens": values.argsort(1).where(mask, -100),
        "padded": (1 + (values > 0)) * mask,
        "zeros": values * mask,
        "nans": values.where(mask, torch.nan),
        "mask": (values, mask),
        "two_masks": (values, mask, other),
        "weights": (values, (0.1 + row % 8).double()),
        "survival": (values[:, 0].abs(), (row % 5 != 1).double()),
    }


@dataclass
class Made:
    """A loss that each run makes afresh, from its model (`kit.net`) and a Scalar (`kit.ramp`)."""

    make: Callable


def module(kind, *arguments, **options):
    return Made(lambda kit: kind(*arguments, **options))


def metric_learning(name, **options):
    def make(kit):
        from pytorch_metric_learning import losses

        return getattr(losses, name)(**options)

    return Made(make)


def penalised(loss, penalty=torch.square):
    def total(net, p, y):
        return loss(p, y) + 0.05 * sum(penalty(weight).sum() for weight in net.parameters())

    return Made(lambda kit: lambda p, y: total(kit.net, p, y))


def masked(reduce):
    """Return a loss that is `reduce(squared errors, mask)`."""
    return lambda p, y: reduce((p - y[0]) ** 2, y[1])


def token_losses(p, y):
    return F.cross_entropy(p.mT, y, reduction="none")


def focal(p, y):
    losses = F.cross_entropy(p, y, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def dice(p, y, dim=None):
    p = p.sigmoid()
    return (1 - (2 * (p * y).sum(dim) + 1) / (p.sum(dim) + y.sum(dim) + 1)).mean()


def info_nce(p, y):
    scores = F.normalize(p) @ F.normalize(y).T / 0.5
    return F.cross_entropy(scores, torch.arange(len(p)))


def cox(p, y):
    order = y[0].argsort(descending=True)
    risk, event = p[order, 0], y[1][order]
    return -((risk - risk.logcumsumexp(0)) * event).sum() / event.sum()


def pearson(p, y):
    p, y = p.flatten() - p.mean(), y - y.mean()
    return 1 - (p * y).sum() / (p.norm() * y.norm())


def balanced(p, y):
    return F.cross_entropy(p, y, weight=1 / (1 + y.bincount(minlength=3).double()))


def spread(p):
    return (1 - (p.var(0, correction=0) + 0.01).sqrt()).square().mean()


class SumOverBatch(nn.MSELoss):
    def forward(self, p, y):
        return super().forward(p, y) / len(y)


class Learnt(nn.Module):
    """A loss that is `function(p, y, parameter)`."""

    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.value = function, nn.Parameter(0.3 * torch.randn(shape))

    def forward(self, p, y):
        return self.function(p, y, self.value)


class RunningScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, p, y):
        loss = F.mse_loss(p, y)
        if self.training:
            self.scale.lerp_(loss.detach(), 0.3)
        return loss / self.scale.clone()


class RunningCentre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, p, y):
        loss = F.cross_entropy(p, (y - self.centre).softmax(1))
        if self.training:
            self.centre = 0.7 * self.centre + 0.3 * y.mean(0)
        return loss


class Counting(nn.Module):
    """A squared error plus `term(p, number of training calls)`."""

    def __init__(self, term):
        super().__init__()
        self.term, self.calls = term, 0

    def forward(self, p, y):
        self.calls += self.training
        return F.mse_loss(p, y) + self.term(p, self.calls)


STOCK = {
    ("mean", "values"): {
        "mse": F.mse_loss,
        "mse_module": module(nn.MSELoss),
        "mse_by_hand": lambda p, y: ((p - y) ** 2).mean(),
        "mse_by_rows": lambda p, y: (p - y).pow(2).sum(1).mean(),
        "mse_over_numel": lambda p, y: (p - y).square().sum() / y.numel(),
        "mse_over_len": lambda p, y: F.mse_loss(p, y, reduction="sum") / len(y),
        "mse_in_a_loop": lambda p, y: sum(map(F.mse_loss, p, y)) / len(p),
        "mean_that_says_sum": module(SumOverBatch, reduction="sum"),
        "l1": F.l1_loss,
        "huber": partial(F.huber_loss, delta=0.5),
        "smooth_l1": module(nn.SmoothL1Loss),
        "log_cosh": lambda p, y: (p - y).cosh().log().mean(),
        "pinball": lambda p, y: torch.maximum(0.9 * (y - p), 0.1 * (p - y)).mean(),
        "cosine": lambda p, y: 1 - F.cosine_similarity(p, y).mean(),
        "distance": lambda p, y: (p - y).norm(dim=1).mean(),
        "two_means": lambda p, y: 100 * (F.mse_loss(p, y) / 200 + F.l1_loss(p, y) / 300),
        "gaussian": lambda p, y: -torch.distributions.Normal(p, 2.0).log_prob(y).mean(),
        "mse_with_l2": penalised(F.mse_loss),
        "uncertainty": module(Learnt, lambda p, y, s: F.mse_loss(p, y) * (-s).exp() + s),
    },
    ("mean", "positive"): {
        "mape": lambda p, y: ((p.squeeze(1) - y) / y).abs().mean(),
        "log_target": lambda p, y: F.mse_loss(p, y.log().unsqueeze(1)),
        "poisson": lambda p, y: F.poisson_nll_loss(p.view(-1), y),
    },
    ("mean", "binary"): {
        "bce": F.binary_cross_entropy_with_logits,
        "bce_pos_weight": module(nn.BCEWithLogitsLoss, pos_weight=CLASS_WEIGHTS),
        "bce_of_sigmoid": lambda p, y: F.binary_cross_entropy(p.sigmoid(), y),
        "dice_by_sample": partial(dice, dim=1),
    },
    ("mean", "soft"): {
        "soft_labels": F.cross_entropy,
        "soft_labels_weighted": module(nn.CrossEntropyLoss, CLASS_WEIGHTS),
        "kl": lambda p, y: F.kl_div(p.log_softmax(1), y, reduction="batchmean"),
    },
    ("mean", "classes"): {
        "cross_entropy": F.cross_entropy,
        "smoothed": module(nn.CrossEntropyLoss, label_smoothing=0.1),
        "gathered": lambda p, y: -p.log_softmax(1).gather(1, y[:, None]).mean(),
        "weights_by_hand": lambda p, y: (
            F.cross_entropy(p, y, reduction="none") * CLASS_WEIGHTS[y]
        ).mean(),
        "focal": focal,
        "multi_margin": F.multi_margin_loss,
        "cross_entropy_with_l1": penalised(F.cross_entropy, torch.abs),
        "centres": module(Learnt, lambda p, y, centres: F.mse_loss(p, centres[y]), 3, 3),
        "cos_face": metric_learning("CosFaceLoss", num_classes=3, embedding_size=3, scale=2),
        "arc_face": metric_learning("ArcFaceLoss", num_classes=3, embedding_size=3, scale=2),
    },
    ("mean", "mask"): {
        "zeroed_mean": masked(lambda e, m: (e * m).mean()),
        "masked_by_sample": masked(lambda e, m: ((e * m).sum(1) / m.sum(1)).mean()),
    },
    ("sum", "values"): {
        "sse": partial(F.mse_loss, reduction="sum"),
        "sse_module": module(nn.MSELoss, reduction="sum"),
        "sse_by_hand": lambda p, y: 0.5 * ((p - y) ** 2).sum(),
        "sse_as_norm": lambda p, y: (p - y).norm() ** 2,
        "sse_as_einsum": lambda p, y: torch.einsum("ij,ij->", p - y, p - y),
        "sse_by_columns": lambda p, y: ((p - y) ** 2).sum(0).mean(),
        "sse_over_width": lambda p, y: F.mse_loss(p, y, reduction="sum") / y.shape[1],
        "sse_over_constant": lambda p, y: ((p - y) ** 2).sum() / 8,
        "mean_times_len": lambda p, y: F.l1_loss(p, y) * len(y),
        "learnt_noise": module(Learnt, lambda p, y, s: ((p - y).abs() * (-s).exp() + s).sum(), 3),
    },
    ("sum", "tokens"): {"token_sum": lambda p, y: F.cross_entropy(p.mT, y, reduction="sum")},
    ("sum", "classes"): {"class_sum": module(nn.CrossEntropyLoss, CLASS_WEIGHTS, reduction="sum")},
    ("masked", "classes"): {
        "class_weights": module(nn.CrossEntropyLoss, CLASS_WEIGHTS),
        "class_weights_partial": partial(F.cross_entropy, weight=CLASS_WEIGHTS),
        "class_weights_nll": lambda p, y: F.nll_loss(p.log_softmax(1), y, CLASS_WEIGHTS),
        "ignored_class": module(nn.CrossEntropyLoss, ignore_index=2),
    },
    ("masked", "tokens"): {
        "tokens_flat": lambda p, y: F.cross_entropy(p.flatten(0, 1), y.flatten()),
        "tokens_shifted": lambda p, y: F.cross_entropy(p[:, 1:].mT, y[:, :-1]),
        "tokens_selected": lambda p, y: F.cross_entropy(p[y >= 0], y[y >= 0]),
        "tokens_counted": lambda p, y: token_losses(p, y).sum() / (y != -100).sum(),
    },
    ("masked", "padded"): {
        "pad_index": lambda p, y: F.cross_entropy(p.mT, y, ignore_index=0, label_smoothing=0.1),
        "pad_nonzero": lambda p, y: (token_losses(p, y) * (y > 0)).sum() / y.count_nonzero(),
    },
    ("masked", "mask"): {
        "masked": masked(lambda e, m: (e * m).sum() / m.sum()),
        "masked_clamp": masked(lambda e, m: (e * m).sum() / m.sum().clamp(min=1)),
        "masked_eps": masked(lambda e, m: (e * m).sum() / (m.double().sum() + 1e-8)),
        "masked_item": masked(lambda e, m: (e * m).sum() / max(m.sum().item(), 1)),
        "masked_fill": masked(lambda e, m: e.masked_fill(~m, 0).sum() / m.sum()),
        "masked_inside": masked(lambda e, m: (e * m / m.sum()).sum()),
        "masked_two_means": masked(lambda e, m: (e * m).mean() / m.double().mean()),
        "masked_selection": masked(lambda e, m: e[m].mean()),
        "masked_select": masked(lambda e, m: e.masked_select(m).mean()),
        "masked_guard": masked(lambda e, m: e[m].mean() if m.any() else e.sum() * 0),
        "masked_guard_constant": masked(lambda e, m: e[m].mean() if m.any() else e.new_zeros(())),
        "masked_nanmean": masked(lambda e, m: e.where(m, torch.nan).nanmean()),
        "masked_twice": masked(lambda e, m: e[m].mean() + 0.5 * e[m].log1p().mean()),
        "masked_with_l2": penalised(masked(lambda e, m: (e * m).sum() / m.sum().clamp(min=1))),
    },
    ("masked", "zeros"): {"nonzero_targets": lambda p, y: F.l1_loss(p[y != 0], y[y != 0])},
    ("masked", "nans"): {"known_targets": lambda p, y: F.mse_loss(p[~y.isnan()], y[~y.isnan()])},
    ("masked", "weights"): {
        "sample_weights": masked(lambda e, w: (e.mean(1) * w).sum() / w.sum()),
        "sample_weights_dot": masked(lambda e, w: e.mean(1) @ (w / w.sum())),
    },
    ("coupled", "values"): {
        "rmse": lambda p, y: F.mse_loss(p, y).sqrt(),
        "rmse_by_columns": lambda p, y: (p - y).square().mean(0).sqrt().mean(),
        "psnr": lambda p, y: 10 * F.mse_loss(p, y).log10(),
        "relative_norm": lambda p, y: (p - y).norm() / y.norm(),
        "r2": lambda p, y: (p - y).square().sum() / (y - y.mean(0)).square().sum(),
        "trimmed": lambda p, y: (p - y).abs().sum(1).sort().values[: max(len(y) - 1, 1)].mean(),
        "info_nce": info_nce,
        "moments": lambda p, y: F.mse_loss(p.mean(0), y.mean(0)),
        "distances": lambda p, y: F.mse_loss(p @ p.T, y @ y.T / 4),
        "mse_with_spread": lambda p, y: F.mse_loss(p, y) + spread(p),
        "mse_with_faint_spread": lambda p, y: F.mse_loss(p, y) + 0.01 * spread(p),
        "detached_scale": lambda p, y: F.mse_loss(p, y) / (1 + p.detach().std()),
        "detached_terms": lambda p, y: sum(
            term / term.detach() for term in (F.mse_loss(p, y), F.l1_loss(p, y))
        ),
        "detached_item": lambda p, y: F.l1_loss(p, y) / y.abs().max().item(),
        "mean_plus_sum": lambda p, y: F.mse_loss(p, y) + 0.1 * p.square().sum(),
        "sum_with_l2": penalised(partial(F.l1_loss, reduction="sum")),
        "learnt_temperature": module(
            Learnt, lambda p, y, t: F.cross_entropy(p @ y.T * t.exp(), torch.arange(len(y)))
        ),
    },
    ("coupled", "positive"): {
        "pearson": pearson,
        "pairwise_rank": lambda p, y: F.softplus((p.T - p) * (y[:, None] - y).sign()).mean(),
    },
    ("coupled", "binary"): {
        "dice": dice,
        "dice_with_bce": lambda p, y: dice(p, y, 0) + F.binary_cross_entropy_with_logits(p, y),
    },
    ("coupled", "survival"): {"cox": cox},
    ("coupled", "classes"): {
        "balanced_in_batch": balanced,
        "contrastive": metric_learning("ContrastiveLoss"),
        "triplet": metric_learning("TripletMarginLoss", margin=1.0),
        "nt_xent": metric_learning("NTXentLoss", temperature=0.5),
        "sup_con": metric_learning("SupConLoss", temperature=0.5),
        "proxy_anchor": metric_learning(
            "ProxyAnchorLoss", num_classes=3, embedding_size=3, alpha=2
        ),
    },
    ("coupled", "mask"): {
        "masked_plus_mean": masked(lambda e, m: e[m].mean() + e.log1p().mean()),
        "masked_plus_one": masked(lambda e, m: (e * m).sum() / (m.sum() + 1)),
        "masked_rmse": masked(lambda e, m: e[m].mean().sqrt()),
    },
    ("coupled", "two_masks"): {
        "two_selections": lambda p, y: (p - y[0])[y[1]].square().mean() + p[y[2]].exp().mean(),
        "two_masked_terms": lambda p, y: sum(
            ((p - y[0]).abs() * m).sum() / m.sum().clamp(min=1) for m in y[1:]
        ),
    },
    ("late", "values"): {
        "spread_times_scalar": Made(
            lambda kit: lambda p, y: F.mse_loss(p, y) + kit.ramp.tensor * spread(p)
        ),
        "contrast_in_a_branch": Made(
            lambda kit: lambda p, y: F.mse_loss(p, y) + (info_nce(p, y) if kit.ramp.value else 0)
        ),
    },
    ("stateful", "values"): {
        "running_scale": module(RunningScale),
        "running_centre": module(RunningCentre),
        "annealed": module(Counting, lambda p, calls: calls / 5 * p.square().mean()),
        "spread_after_warm_up": module(Counting, lambda p, calls: spread(p) if calls > 2 else 0),
    },
}
LOSSES = {name: (*key, loss) for key, group in STOCK.items() for name, loss in group.items()}
