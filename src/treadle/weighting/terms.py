"""Check each term of a loss at its own scale, since a small one hides in the total's rounding."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from treadle.internals.interception import scalar_nodes_of
from treadle.weighting.counts import Counts


class Term(NamedTuple):
    """A reduction to a scalar, from which only scalar arithmetic leads to the loss.

    Attributes:
        value: Its result times the loss's derivative by that: what it adds to the loss.
        factor: The loss's derivative by each element that it reduces.
        size: The number of elements in its first argument.
        heads: The first elements of each floating argument.
    """

    value: float
    factor: float
    size: int
    heads: Sequence[Tensor]


# By call site, place among the terms of that site, and their number, which a loop may change.
Terms = dict[tuple[str, int, int], Term]


def terms_of(loss: Tensor, counts: Counts) -> Terms:
    """Return the terms of a loss whose `counts` kept their arguments. The graph stays usable."""
    scalars = scalar_nodes_of(loss)
    found = [(each, kept) for each, kept in counts.reductions if each.node in scalars]
    try:
        edges = [GradientEdge(each.node, 0) for each, _ in found]
        slopes = torch.autograd.grad(loss, edges, retain_graph=True) if edges else ()
    except RuntimeError:  # An operation has no derivative, or the trial kept too little for it.
        return {}
    terms, totals, seen = {}, Counter(each.site for each, _ in found), Counter[str]()
    for (each, (result, size, heads)), slope in zip(found, slopes, strict=True):
        count = 1.0 if each.kind == "sum" else float(each.value)
        factor = slope.item() / count if count else 0.0
        term = Term(slope.item() * result.item(), factor, size, heads)
        terms[each.site, seen[each.site], totals[each.site]] = term
        seen[each.site] += 1
    return terms


def is_misweighted(whole: Term, first: Term, share: float, rounding: float) -> bool | None:
    """Return whether a batch's first part, given this share, weights its elements differently.

    The factors come from counts and coefficients, so the model's rounding does not blur them. The
    answer is `None` if the elements differ too: they may have been normalized beforehand.
    """
    if not (whole.factor and first.value):
        return None
    ratio = share * first.factor / whole.factor
    if abs(ratio - 1) <= rounding:
        return False
    if first.size >= whole.size or not first.heads or not first.heads[0].any():
        return None
    allowed = (1 - min(ratio, 1 / ratio)) / 8 if ratio > 0 else 0
    for ours, theirs in zip(first.heads, whole.heads, strict=False):
        gap = torch.dist(ours[: len(theirs)], theirs[: len(ours)])
        if not gap <= allowed * ours.norm():
            return None
    return True
