"""Settle by arithmetic whether a loss splits: compare a real batch's loss with its parts'."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.weighting.counts import Count, CountIndex, Counts
from treadle.weighting.trials import Call, Trials

# If several counts fit, as a mask that is all ones does, the one that can vary most is taken.
_KINDS = ("classes", "nanmean", "sum", "total", "divisor", "mean", "axis", "scale")


class Rule(NamedTuple):
    """How the losses of batches add up to the loss of all of them.

    Attributes:
        kind: `"summed"`, or what the loss is a mean over: `"samples"`, or a kind of `Counts`.
        place: Which count of that kind.
        splits: False if neither a mean nor a sum gives the whole batch's loss and gradient.
        pure: Whether the loss was seen to go by its arguments alone, and to change nothing.
        checked: Whether arithmetic bore it out.
        assumed: Whether nothing did, neither arithmetic nor the way in which it was made.
        settled: False until a batch has had something to score.
        reads_activations: Whether the loss reads results that the model does not return.
        by_position: Whether the loss depends on where in the batch a sample is.
        others: The counts that fitted too, each with its ratio to this one. If they part, the loss
            may have terms that are means over different things.
    """

    kind: str = "samples"
    place: CountIndex = CountIndex()
    splits: bool = True
    pure: bool = False
    checked: bool = False
    assumed: bool = False
    settled: bool = True
    reads_activations: bool = False
    by_position: bool = False
    others: tuple[tuple[str, CountIndex, float], ...] = ()


def from_state(state: Sequence[Any]) -> Rule:
    """Return the rule of which `to_state` made plain lists."""
    kind, place, *flags, others = state
    return Rule._make(
        [kind, CountIndex(*place), *flags, tuple((k, CountIndex(*p), r) for k, p, r in others)]
    )


def to_state(rule: Rule) -> list[Any]:
    """Return a rule as plain lists."""
    return [
        rule.kind,
        [*rule.place],
        *rule[2:-1],
        [[k, [*p], ratio] for k, p, ratio in rule.others],
    ]


def agreed(rules: Sequence[Rule]) -> Rule:
    """Return the one rule for ranks that have each found their own."""
    order = (*_KINDS, "samples", "summed").index
    return min(rules, key=lambda r: (not r.settled, r.splits, not r.checked, r.pure, order(r.kind)))


def from_single_call(counts: Counts, loss: Tensor) -> Rule:
    """Return the rule that one call shows: that of the reduction that the loss is, if any.

    It is not settled if the call had nothing to score.
    """
    if loss == 0 or not loss.isfinite():
        kind = "mean" if counts.of("mean") else "divisor"
        return _empty(counts, set()) or Rule(kind, settled=False)
    for kind in ("classes", "nanmean", "mean", "samples", "sum"):
        for place, each in counts.places(kind):
            if each.result is loss and each.node is loss.grad_fn:
                return Rule("summed" if kind == "sum" else kind, place)
    return Rule(assumed=True)


def _empty(counts: Counts, nodes: set[Any]) -> Rule | None:
    """Return a rule by a count that is zero. A divisor is then zero too, or kept from that."""
    divisors = [each for each in _constant(counts.of("divisor")) if _feeds(each, nodes, False)]
    guarded = any(0 <= float(each.value) <= 1 for each in divisors)
    for kind in _KINDS:
        for place, each in counts.places(kind):
            used = guarded if kind in ("sum", "total") else _feeds(each, nodes, False)
            if used and _constant([each]) and each.value == 0:
                return Rule(kind, place, settled=False)
    return None


def by_arithmetic(trials: Trials, known: Rule, values: float, gradients: float) -> Rule | None:
    """Return the rule that the trials follow, or `None` if they cannot show it.

    Args:
        known: The rule so far, which stays if it fits.
        values, gradients: The relative differences that rounding may explain.
    """
    if not trials.made:
        return None
    first = trials.made[0][0]
    if (empty := _empty(first.counts, first.nodes)) is not None:
        return empty
    sizes = [abs(call.loss.item()) / call.samples for trial in trials.made for call in trial]
    margin = values * max(filter(math.isfinite, sizes), default=0.0)
    fitting = [
        rule
        for rule in [known] * known.checked + [*_candidates(first)]
        if all(_values_agree(rule, trial, values, margin) for trial in trials.made)
    ]
    for rule in fitting[:1]:
        if rule.kind == "summed" and (given := _given_count(first, trials.constants())):
            return given
        splits = all(_gradients_agree(rule, trial, gradients) for trial in trials.made)
        # If just one part has anything to score, a constant fits as well as a count.
        settled = not splits or any(all(part.loss.abs() > 0 for part in t) for t in trials.made)
        kinds = {"classes", "nanmean", "mean", "sum", "divisor"}
        kinds -= {"divisor"} if any(each.kind == "sum" for each in fitting) else set()
        others = {each[:2]: each for each in fitting if each.kind in kinds and each[:2] != rule[:2]}
        own = _weight(rule, first) if rule.kind in kinds else 0
        ratios = tuple((*key, _weight(each, first) / own) for key, each in others.items() if own)
        return Rule(*rule[:2], splits, trials.pure, True, settled=settled, others=ratios)
    return None if trials.drew_apart else Rule(splits=False, checked=True)


def _given_count(call: Call, constants: list[float]) -> Rule | None:
    """Return a rule for a sum over a count that comes with the batch, and so seems a constant."""
    for place, each in call.counts.places("divisor"):
        if _feeds(each, call.nodes, False) and float(each.value) in constants:
            return Rule("divisor", place)
    return None


def _candidates(call: Call) -> Iterator[Rule]:
    """Yield the rules that this call allows, the likeliest to hold for other batches first."""
    nodes = call.nodes
    # A mean that is only logged is no count. A mask's share has no graph, but may be one.
    divisions = call.counts.of("divisor") + call.counts.of("scale")
    divisors = [each for each in _constant(divisions) if _feeds(each, nodes, True)]
    for kind in _KINDS:
        found = sorted(call.counts.places(kind), key=lambda x: x[1].node not in nodes)
        for place, each in found:
            if kind in ("sum", "total"):
                near = (abs(float(d.value) / float(each.result) - 1) < 1e-3 for d in divisors)
                likely = bool(_constant([each]) and each.result != 0 and any(near))
            else:
                likely = bool(_constant([each])) and _feeds(
                    each, nodes, kind in ("divisor", "scale")
                )
            if likely:
                yield Rule(kind, place)
    yield from (Rule("samples"), Rule("summed"))


def _values_agree(rule: Rule, trial: Sequence[Call], tolerance: float, margin: float) -> bool:
    whole, *parts = trial
    if rule.kind != "summed":
        weight = _weight(rule, whole)
        if not math.isclose(
            weight, sum(_weight(rule, p) for p in parts), rel_tol=1e-3, abs_tol=1e-3
        ):
            return False
        if weight <= 0:
            return weight == 0
    terms = [share * part.loss.item() for share, part in _shares(rule, trial)]
    return abs(whole.loss.item() - sum(terms)) <= margin + tolerance * sum(map(abs, terms))


def _gradients_agree(rule: Rule, trial: Sequence[Call], tolerance: float) -> bool:
    shares = _shares(rule, trial)
    gaps, sizes = [], []
    for at, gradient in enumerate(trial[0].gradients if shares else ()):
        terms = [share * part.gradients[at].to_dense() for share, part in shares]
        gaps.append(torch.dist(gradient.to_dense(), sum(terms[1:], terms[0])).item())
        sizes.append(sum(term.norm().item() for term in terms))
    # A gradient that is zero but for rounding, as a bias's before a softmax, shows nothing.
    floor = 0.01 * max(sizes, default=0.0)
    return not any(gap > tolerance * (size + floor) for gap, size in zip(gaps, sizes, strict=True))


def _weight(rule: Rule, call: Call) -> float:
    found = None if rule.kind == "samples" else call.counts.weight(*rule[:2], call.loss)
    return call.samples if found is None else float(found)


def _shares(rule: Rule, trial: Sequence[Call]) -> list[tuple[float, Call]]:
    parts = trial[1:]
    if rule.kind == "summed":
        return [(1.0, part) for part in parts]
    total = sum(_weight(rule, part) for part in parts)
    return [(_weight(rule, part) / total, part) for part in parts if _weight(rule, part) and total]


def _feeds(count: Count, nodes: set[Any], without_graph: bool) -> bool:
    return not nodes or count.node in nodes or (without_graph and count.node is None)


def _constant(counts: list[Count]) -> list[Count]:
    """Keep those that the weights do not bear on. Dice is a mean too, but over its predictions."""
    return [each for each in counts if not getattr(each.value, "requires_grad", False)]
