"""Choose the weighting under which a batch's parts give its loss and gradient."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.weighting.counts import Count, CountIndex, Counts
from treadle.weighting.terms import is_misweighted
from treadle.weighting.trials import Call, Trials

# If several counts fit, as under a mask of all ones, the one that can vary most comes first.
_KINDS = (
    "classes", "nanmean", "sum", "total", "divisor", "rows", "mean", "axis", "scale", "factor",
)  # fmt: skip
# The kinds that divide by a number, which may have been computed anywhere.
DIVISIONS = ("divisor", "scale", "factor")


class Rule(NamedTuple):
    """How micro-batches' losses combine into the large batch's.

    Checkpoints store the fields by position, so their order must not change.

    Attributes:
        kind: `"summed"`, or the normalizer: `"samples"`, or a kind of `Counts`.
        place: Which count of that kind.
        splits: False if neither a mean nor a sum gives the whole batch's loss and gradient.
        pure: Whether the loss was seen to depend only on its arguments, with no side effects.
        checked: Whether trials confirmed the rule.
        assumed: Whether neither trials nor the loss's last operation support it.
        settled: False until a batch has had targets to score.
        reads_activations: Whether the loss reads results that the model does not return.
        by_position: Whether the loss depends on the order of the samples.
        others: The counts that also fitted, each with its ratio to this one, and whether it
            normalizes one of several terms. If a ratio changes, the rule is in doubt.
        misfits: The counts that a batch has shown to normalize nothing, though they fit others.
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
    others: tuple[tuple[str, CountIndex, float, bool], ...] = ()
    misfits: frozenset[tuple[str, CountIndex]] = frozenset()

    def without(self, misfits: frozenset[tuple[str, CountIndex]]) -> "Rule":
        """Return this rule with more `misfits`, which are then not among its `others`."""
        misfits |= self.misfits
        others = tuple(each for each in self.others if each[:2] not in misfits)
        return self._replace(others=others, misfits=misfits)

    def of_terms(self) -> "Rule":
        """Return this rule without the `others` that normalize no term."""
        return self._replace(others=tuple(each for each in self.others if each[-1]))


def from_state(state: Sequence[Any]) -> Rule:
    """Invert `to_state`."""
    kind, place, *flags, others = state[:10]
    misfits = frozenset((k, CountIndex(*p)) for k, p in state[10:])
    others = tuple((k, CountIndex(*p), ratio, any(term)) for k, p, ratio, *term in others)
    return Rule._make([kind, CountIndex(*place), *flags, others, misfits])


def to_state(rule: Rule) -> list[Any]:
    """Return a rule as nested lists, for a checkpoint."""
    others = [[kind, [*index], *rest] for kind, index, *rest in rule.others]
    misfits = [[kind, [*index]] for kind, index in sorted(rule.misfits)]
    return [rule.kind, [*rule.place], *rule[2:-2], others, *misfits]


def agreed(rules: Sequence[Rule]) -> Rule:
    """Return the most cautious of the settled rules that the ranks have found."""
    order = (*_KINDS, "samples", "summed").index
    best = min(rules, key=lambda r: (not r.settled, r.splits, not r.checked, r.pure, order(r.kind)))
    return best.without(frozenset().union(*(rule.misfits for rule in rules)))


def from_single_call(counts: Counts, loss: Tensor) -> Rule:
    """Return an unchecked rule from the loss's last operation, if that is a reduction.

    It is not settled if the call had no targets to score.
    """
    if loss == 0 or not loss.isfinite():
        kind = "mean" if counts.of("mean") else "divisor"
        return _zero_count_rule(counts, set()) or Rule(kind, settled=False)
    for kind in ("classes", "nanmean", "mean", "rows", "sum"):
        for index, each in counts.indexed(kind):
            if each.result is loss and each.node is loss.grad_fn:
                return Rule("summed" if kind == "sum" else kind, index)
    return Rule(assumed=True)


def _zero_count_rule(counts: Counts, nodes: set[Any]) -> Rule | None:
    """Return an unsettled rule if a count is zero, and so a divisor is zero or clamped."""
    divisors = [each for each in counts.of("divisor") if _is_constant(each)]
    guarded = any(0 <= float(each.value) <= 1 for each in divisors if _feeds(each, nodes, False))
    for kind in _KINDS:
        for index, each in counts.indexed(kind):
            used = guarded if kind in ("sum", "total") else _feeds(each, nodes, False)
            if used and _is_constant(each) and each.value == 0:
                return Rule(kind, index, settled=False)
    return None


def from_trials(trials: Trials, known: Rule, values: float, gradients: float) -> Rule | None:
    """Return the rule that the trials follow, or `None` if they cannot show it.

    Args:
        known: The rule so far, which stays if it fits.
        values, gradients: The relative differences that rounding may explain.
    """
    if not trials.calls:
        return None
    first = trials.calls[0][0]
    if (empty := _zero_count_rule(first.counts, first.nodes)) is not None:
        return empty
    sizes = [abs(call.loss.item()) / call.samples for trial in trials.calls for call in trial]
    margin = values * max(filter(math.isfinite, sizes), default=0.0)
    candidates = [*_candidates(first)]
    fitting = [
        rule
        for rule in [known] * known.checked + candidates
        if all(_values_agree(rule, trial, values, margin) for trial in trials.calls)
    ]
    # With other random numbers, a term's values cannot be compared.
    noise = math.inf if trials.drew_apart else values
    exact = (r for r in fitting if all(_terms_agree(r, trial, noise) for trial in trials.calls))
    best = next(exact, None)
    for rule in [best] if best else fitting[:1]:
        if rule.kind == "summed" and (given := _batch_constant_rule(first, trials.constants())):
            return given
        splits = bool(best) and all(_gradients_agree(rule, t, gradients) for t in trials.calls)
        # If only one part has targets, a constant fits as well as a count.
        settled = not splits or any(all(part.loss.abs() > 0 for part in t) for t in trials.calls)
        others = tuple(_others(rule, fitting, first))
        # Such as the size of a mean that is divided by a mask's mean, once the mask has gaps.
        misfits = {each[:2] for each in candidates if each.kind == "mean" and each not in fitting}
        found = Rule(*rule[:2], splits, trials.pure, True, settled=settled, others=others)
        return found.without(known.misfits.union(misfits if splits and settled else ()))
    return None if trials.drew_apart else Rule(splits=False, checked=True)


def _others(
    rule: Rule, fitting: list[Rule], call: Call
) -> Iterator[tuple[str, CountIndex, float, bool]]:
    """Yield the entries of `Rule.others`."""
    if rule.kind not in _KINDS or not (own := _weight(rule, call)):
        return
    sites = [site for (site, *_), term in call.terms.items() if term.factor]
    for (kind, index), each in {each[:2]: each for each in fitting}.items():
        if kind in _KINDS and (kind, index) != rule[:2]:
            reduces = kind in ("classes", "nanmean", "mean", "rows")
            term = index.site in sites if reduces else not _divides_aside(each, call)
            yield kind, index, _weight(each, call) / own, term and len(sites) > 1


def _divides_aside(rule: Rule, call: Call) -> bool:
    """Return whether a count only divides scalars outside the loss's graph, as in an accuracy."""
    if rule.kind not in ("sum", "total", "divisor", "factor"):
        return False
    count = _weight(rule, call)
    if rule.kind == "total":  # The divisor is the mean.
        count /= _weight(rule._replace(kind="mean"), call) or 1
    inside = (
        e for e in _divisions(call, DIVISIONS) if _feeds(e, call.nodes, e.result.numel() != 1)
    )
    return not any(_is_near(float(each.value), count) for each in inside)


def _divisions(call: Call, kinds: Sequence[str]) -> list[Count]:
    """Return those by a constant. One of a mask has no graph, but may be the normalizer."""
    found = (each for each in call.counts.found if each.kind in kinds)
    return [each for each in found if _is_constant(each) and _feeds(each, call.nodes, True)]


def _is_near(divisor: float, count: float) -> bool:
    return abs(divisor - count) < 1e-3 * abs(count)


def _batch_constant_rule(call: Call, constants: list[float]) -> Rule | None:
    """Return a rule for a sum divided by a scalar in the batch, which looks like a constant."""
    for index, each in call.counts.indexed("divisor"):
        if _feeds(each, call.nodes, False) and float(each.value) in constants:
            return Rule("divisor", index)
    return None


def _candidates(call: Call) -> Iterator[Rule]:
    """Yield the rules that this call allows, the likeliest to hold for other batches first."""
    nodes = call.nodes
    # A coefficient of 1 is no sign that the mean of a full mask divides anything.
    divisors = {"sum": _divisions(call, DIVISIONS), "total": _divisions(call, ("divisor", "scale"))}
    rules = []
    for kind in _KINDS:
        found = sorted(call.counts.indexed(kind), key=lambda x: x[1].node not in nodes)
        for index, each in found:
            if not _is_constant(each):
                continue
            if kind in divisors:
                likely = any(_is_near(float(d.value), float(each.result)) for d in divisors[kind])
            else:  # Ignore what is only logged.
                likely = _feeds(each, nodes, kind in DIVISIONS)
            if likely:
                rules.append(Rule(kind, index))
    yield from sorted(rules, key=lambda rule: _divides_aside(rule, call))
    yield from (Rule("samples"), Rule("summed"))
    # But it may multiply something, so the rule is in doubt once that mask has gaps.
    if any(float(each.value) == 1 for each in _divisions(call, ["factor"])):
        yield from (Rule("total", i) for i, each in call.counts.indexed("total") if _is_full(each))


def _is_full(total: Count) -> bool:
    return _is_constant(total) and float(total.result) == 1


def _values_agree(rule: Rule, trial: Sequence[Call], tolerance: float, margin: float) -> bool:
    whole, *parts = trial
    if rule.kind != "summed":
        weight = _weight(rule, whole)
        total = sum(_weight(rule, part) for part in parts)
        if not math.isclose(weight, total, rel_tol=_count_rounding(whole), abs_tol=1e-3):
            return False
        if weight <= 0:
            return weight == 0
    terms = [share * part.loss.item() for share, part in _shares(rule, trial)]
    return abs(whole.loss.item() - sum(terms)) <= margin + tolerance * sum(map(abs, terms))


def _terms_agree(rule: Rule, trial: Sequence[Call], tolerance: float) -> bool:
    """Return whether each term follows the rule by itself, however small it is."""
    whole, shares = trial[0], _shares(rule, trial)
    if len(shares) < 2:  # A part without targets may still have a value, but has no weight.
        return True
    (share, first), rounding = shares[0], 2 * _count_rounding(whole)
    for key, term in whole.terms.items():
        if not all(key in part.terms for _, part in shares):
            continue
        wrong = is_misweighted(term, first.terms[key], share, rounding)
        if wrong is None:
            values = [each * part.terms[key].value for each, part in shares]
            # A term that is nearly zero by cancellation is all rounding.
            size = sum(map(abs, values)) + 0.01 * abs(whole.loss.item())
            wrong = abs(term.value - sum(values)) > tolerance * size
        if wrong:
            return False
    return True


def _count_rounding(call: Call) -> float:
    """Return the relative error of a count: an epsilon in a divisor, or half precision's."""
    tensors = [t for each in call.counts.found for t in (each.value, each.result)]
    dtypes = {t.dtype for t in tensors if isinstance(t, Tensor) and t.is_floating_point()}
    return max([1e-3, *(torch.finfo(dtype).eps for dtype in dtypes)])


def _gradients_agree(rule: Rule, trial: Sequence[Call], tolerance: float) -> bool:
    shares = _shares(rule, trial)
    gaps, sizes = [], []
    for at, gradient in enumerate(trial[0].gradients if shares else ()):
        terms = [share * part.gradients[at].to_dense() for share, part in shares]
        gaps.append(torch.dist(gradient.to_dense(), sum(terms[1:], terms[0])).item())
        sizes.append(sum(term.norm().item() for term in terms))
    # Ignore gradients that are zero up to rounding, such as a bias's before a softmax.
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
    """Return whether a count is in the loss's graph. `without_graph` admits one with no node."""
    return not nodes or count.node in nodes or (without_graph and count.node is None)


def _is_constant(count: Count) -> bool:
    """Return whether a count is independent of the weights. Dice's denominator is not."""
    return not getattr(count.value, "requires_grad", False)
