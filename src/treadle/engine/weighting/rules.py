"""Settle by arithmetic whether a loss splits: compare a real batch's loss with its parts'."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine.undo import Undo
from treadle.engine.weighting.counts import Count, Counts
from treadle.engine.weighting.rows import size_in_bytes, take
from treadle.internals.interception import AfterDraws, nodes_of
from treadle.nested import leaves, map_leaves

# Of larger outputs, only the first samples are tried.
TRIED_BYTES = 2**26
# If several counts fit, as a mask that is all ones does, the one that can vary most is taken.
_KINDS = ("classes", "nanmean", "sum", "total", "divisor", "mean", "axis")


class Rule(NamedTuple):
    """How the losses of batches add up to the loss of all of them.

    Attributes:
        kind: `"summed"`, or what the loss is a mean over: `"samples"`, or a kind of `Counts`.
        index: Which count of that kind, from the end.
        splits: False if neither a mean nor a sum gives the whole batch's loss and gradient.
        pure: Whether the loss was seen to go by its arguments alone, and to change nothing.
        checked: Whether arithmetic bore it out.
        settled: False until a batch has had something to score.
    """

    kind: str = "samples"
    index: int = -1
    splits: bool = True
    pure: bool = False
    checked: bool = False
    settled: bool = True


class _Call(NamedTuple):
    """The loss of some of a batch's samples."""

    samples: int
    loss: Tensor
    counts: Counts
    gradients: list[Tensor]
    nodes: set[Any]

    def weight(self, rule: Rule) -> float:
        found = None if rule.kind == "samples" else self.counts.weight(*rule[:2], self.loss)
        return self.samples if found is None else float(found)


def agreed(rules: Sequence[Rule]) -> Rule:
    """Return the one rule for ranks that have each found their own."""
    return min(rules, key=lambda r: (not r.settled, r.splits, not r.checked, r.pure, _rank(r.kind)))


def provisional(counts: Counts, loss: Tensor) -> Rule | None:
    """Return a rule for the time being, if this call had nothing to score and so shows nothing."""
    if loss.isfinite() and loss != 0:
        return None
    if (empty := _empty(counts, set())) is not None:
        return empty
    return Rule("mean" if counts.of("mean") else "divisor", settled=False)


def _empty(counts: Counts, nodes: set[Any]) -> Rule | None:
    """Return a rule by a count that is zero. A divisor is then zero too, or kept from that."""
    divisors = [each for each in _constant(counts.of("divisor")) if _feeds(each, nodes, False)]
    guarded = any(0 <= float(each.value) <= 1 for each in divisors)
    for kind in _KINDS:
        for index, each in _from_the_end(counts.of(kind)):
            used = guarded if kind in ("sum", "total") else _feeds(each, nodes, False)
            if used and _constant([each]) and each.value == 0:
                return Rule(kind, index, settled=False)
    return None


def by_construction(counts: Counts, loss: Tensor) -> Rule:
    """Return the rule of a loss that cannot be tried: that of the reduction that it is, if any."""
    for kind in ("classes", "nanmean", "mean", "sum"):
        for index, each in _from_the_end(counts.of(kind)):
            if each.result is loss and each.node is loss.grad_fn:
                return Rule("summed") if kind == "sum" else Rule(kind, index)
    return Rule()


def by_arithmetic(
    function: Callable[[Any], Tensor],
    batch: Any,
    samples: int,
    undo: Undo,
    tolerance: float,
    outputs: bool,
) -> Rule | None:
    """Return the rule that the losses of `batch` and of its parts follow, if they can be had.

    Args:
        undo: Puts back what each call of `function` changes.
        outputs: Whether `batch` is `(prediction, target)`, so that gradients can be compared too.
    """
    count = min(samples, max(2, samples * TRIED_BYTES // max(size_in_bytes(batch), 1)))
    whole = list(range(count))
    # Uneven parts differ most. Large ones are so alike that a root of a mean passes for a mean.
    third = math.ceil(count / 3)
    cuts = [(whole[:third], whole[third:] or [0])] + [([0], [1])] * (count > 2)
    trials = []
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.enable_grad():
        try:
            caller = _Caller(function, take(batch, whole, samples), count, undo, outputs)
            calls = [caller(cuts[0][0] + cuts[0][1])]
        except Exception:  # The user's code need not work on anything but a real batch.
            return None
        for first, second in cuts:
            with suppress(Exception):
                both = calls.pop() if calls else caller(first + second)
                trials.append((both, caller(first), caller(second)))
    if not trials:
        return None
    if (empty := _empty(trials[0][0].counts, trials[0][0].nodes)) is not None:
        return empty
    sizes = [abs(call.loss.item()) / call.samples for trial in trials for call in trial]
    margin = tolerance * max(filter(math.isfinite, sizes), default=0.0)
    for rule in _candidates(trials[0][0]):
        if all(_values_agree(rule, trial, tolerance, margin) for trial in trials):
            splits = all(_gradients_agree(rule, trial, 10 * tolerance) for trial in trials)
            return rule._replace(splits=splits, pure=outputs and caller.pure, checked=True)
    return None if caller.drew_apart else Rule(splits=False, checked=True)


class _Caller:
    """Calls a function on some samples, each of which gets the random draws that it first got."""

    def __init__(
        self, function: Callable[[Any], Tensor], batch: Any, count: int, undo: Undo, outputs: bool
    ) -> None:
        self._function, self._count, self._undo = function, count, undo
        self._batch, self._inputs = batch, []
        if outputs:
            self._batch = map_leaves(differentiable, batch[0]), batch[1]
            self._inputs = [tensor for tensor in leaves(self._batch[0]) if tensor.requires_grad]
        self._draws: list[Any] | None = None
        self.pure, self.drew_apart = True, False

    def __call__(self, rows: list[int]) -> _Call:
        first = self._draws is None
        self._draws = self._draws or []
        earlier = iter(self._draws)
        see = self._keep if first else lambda drawn: self._repeat(drawn, next(earlier, None), rows)
        # With no gradient to compare, no activation needs to be kept.
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None)
        batch = take(self._batch, rows, self._count)
        with self._undo.trial():
            with nullcontext() if self._inputs else forgetting, AfterDraws(see), Counts() as counts:
                loss = self._function(batch)
            self.drew_apart |= self._undo.drew(torch_too=False)
            self.pure = self.pure and bool(self._inputs) and not self._undo.changed()
            self.pure = self.pure and not self._undo.drew()
            gradients = [torch.zeros_like(tensor) for tensor in self._inputs]
            if self._inputs and loss.requires_grad:
                gradients = [*torch.autograd.grad(loss, self._inputs, materialize_grads=True)]
        return _Call(len(rows), loss, counts, gradients, nodes_of(loss))

    def _keep(self, result: Any) -> None:
        assert self._draws is not None
        self._draws.append(result.clone() if isinstance(result, Tensor) else None)

    def _repeat(self, result: Any, first: Tensor | None, rows: list[int]) -> None:
        if first is not None and isinstance(result, Tensor):
            tried = max(self._count, 2)
            if first.ndim and len(first) % tried == 0 and result.shape != first.shape:
                first = first.unflatten(0, (tried, -1))[rows].flatten(0, 1)
            # Whole numbers below the batch's size may stand for its samples, as in a shuffle.
            shuffles = first.dtype == torch.int64 and first.ndim and first.max() < tried
            if result.shape == first.shape and not shuffles:
                result.copy_(first)
                return
        self.drew_apart = True


def differentiable(tensor: Tensor) -> Tensor:
    """Return a leaf with the values of `tensor`, which collects a gradient if its type can."""
    return tensor.detach().requires_grad_(tensor.is_floating_point() or tensor.is_complex())


def _candidates(call: _Call) -> Iterator[Rule]:
    """Yield the rules that this call allows, the likeliest to hold for other batches first."""
    nodes = call.nodes
    # A mean that is only logged is no count. A mask's share has no graph, but may be one.
    divisors = [each for each in _constant(call.counts.of("divisor")) if _feeds(each, nodes, True)]
    for kind in _KINDS:
        found = sorted(_from_the_end(call.counts.of(kind)), key=lambda x: x[1].node not in nodes)
        for index, each in found:
            if kind in ("sum", "total"):
                near = (abs(float(d.value) / float(each.result) - 1) < 1e-3 for d in divisors)
                likely = bool(_constant([each]) and each.result != 0 and any(near))
            else:
                likely = bool(_constant([each])) and _feeds(each, nodes, kind == "divisor")
            if likely:
                yield Rule(kind, index)
    yield from (Rule("samples"), Rule("summed"))


def _values_agree(rule: Rule, trial: Sequence[_Call], tolerance: float, margin: float) -> bool:
    whole, *parts = trial
    if rule.kind != "summed":
        weight = whole.weight(rule)
        if not math.isclose(weight, sum(p.weight(rule) for p in parts), rel_tol=1e-3, abs_tol=1e-3):
            return False
        if weight <= 0:
            return weight == 0
    terms = [share * part.loss.item() for share, part in _shares(rule, trial)]
    return abs(whole.loss.item() - sum(terms)) <= margin + tolerance * sum(map(abs, terms))


def _gradients_agree(rule: Rule, trial: Sequence[_Call], tolerance: float) -> bool:
    if not (shares := _shares(rule, trial)):
        return True
    for at, gradient in enumerate(trial[0].gradients):
        terms = [share * part.gradients[at] for share, part in shares]
        if (gradient - sum(terms)).norm() > tolerance * sum(term.norm() for term in terms):
            return False
    return True


def _shares(rule: Rule, trial: Sequence[_Call]) -> list[tuple[float, _Call]]:
    parts = trial[1:]
    if rule.kind == "summed":
        return [(1.0, part) for part in parts]
    total = sum(part.weight(rule) for part in parts)
    return [(part.weight(rule) / total, part) for part in parts if part.weight(rule) and total]


def _feeds(count: Count, nodes: set[Any], without_graph: bool) -> bool:
    return not nodes or count.node in nodes or (without_graph and count.node is None)


def _constant(counts: list[Count]) -> list[Count]:
    """Keep those that the weights do not bear on. Dice is a mean too, but over its predictions."""
    return [each for each in counts if not getattr(each.value, "requires_grad", False)]


def _from_the_end(counts: list[Count]) -> list[tuple[int, Count]]:
    return [(-1 - at, each) for at, each in enumerate(reversed(counts))]


def _rank(kind: str) -> int:
    return (*_KINDS, "samples", "summed").index(kind)
