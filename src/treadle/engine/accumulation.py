"""Gradient accumulation: make one update's micro-batches, on all ranks, equal the large batch.

Each micro-batch's gradients are multiplied by its loss's weight (its samples, tokens or class
weights), and the sum is divided by the total weight. Weighting after the backward pass keeps
float16 gradients in range, and lets the NaN gradients of a mean over nothing be dropped. A loss
that couples samples is instead called once on the joined outputs, through the gradient cache.
"""

import itertools
import math
from bisect import bisect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from treadle.data.async_to_host import AsyncToHost
from treadle.data.batch_ops import BatchAxisError, detached, join, size_in_bytes
from treadle.data.counting import check_proportions
from treadle.engine.gradients import BatchGradients, Gradients, GradientSync, StepView, Sums
from treadle.engine.rollback import Saved
from treadle.errors import ModelError
from treadle.internals.interception import uncompiled
from treadle.metrics.logs import read_logs
from treadle.metrics.loss_meter import LossMeter
from treadle.nested import map_leaves
from treadle.protocols import Output, Stateful
from treadle.randomness import RandomState, seeded
from treadle.undo import Undo
from treadle.weighting import gradient_cache, rules
from treadle.weighting.gradient_cache import BatchOutputs, GradientCache
from treadle.weighting.rule_finder import norm_layers_in_eval
from treadle.weighting.weighted import DECLARED, Outputs, samples_for

# Up to this size, every update's outputs are joined to check that its loss is decomposable.
CHECKED_BYTES = 2**24
# Weights and batches up to this size leave room for a trial on more samples than a batch has.
TINY_BYTES = 2**20


class Accumulation(Stateful):
    """The gradient accumulation of one step, and the checks of the rule that weights its loss.

    Attributes:
        batch: The micro-batch that is in the model.
        stacks: Whether two batches concatenated are known to equal the larger batch.
    """

    _like: Tensor  # A loss, for its type and device.

    def __init__(self, step: StepView, sync: GradientSync, device: torch.device) -> None:
        self._step, self._task, self._device = step, step.forward.training, device
        self._sync = sync
        self.batch: Any = None
        self.stacks = False
        self._windows, self._agreed = 0, self._task.rule
        self._counts_differ = False  # The candidates for the loss's weight have disagreed.
        self._joins = True  # Until joining has failed, for a loss that does not need it.
        self._totals: Gradients | None = None  # Set while the last micro-batch is in the model.
        self._eager: tuple[Tensor, Callable[[], Any]] | None = None  # A loss, and its weight.

    @property
    def _batches(self) -> int:
        """The batches in a whole update, on all ranks."""
        return self._step.accumulate * self._sync.group.world_size

    def check_loss(self, window: list[Any], compiled: bool, new_epoch: bool) -> bool:
        """Before an update, try the loss if that is due. Return whether its rule has changed."""
        task, several = self._task, self._batches > 1
        # A rank may have learnt more by itself, but all must take the same path.
        before = self._agreed if several else task.rule
        if before is DECLARED:
            return False
        self._windows += 1
        # What was checked on one batch may stop being so, as when a term is switched on.
        due = self._windows.bit_count() == 1 or (new_epoch and not task.kept_bytes)
        due = due and before.checked and before.splits and not self._calls_once()
        if not ((several and due) or (not before.settled and (several or compiled))):
            return False
        self._find_rule(window, 1 if before.settled else len(window))
        return task.rule != before

    def _find_rule(self, window: list[Any], most: int) -> None:
        """Try the loss on up to so many batches, and agree with the other ranks on its rule."""
        task, sync = self._task, self._sync
        batches = [(batch, task.samples_in(batch)) for batch in window]
        if not sync.whole_model:  # All ranks then call the model equally often.
            batches = sync.group.broadcast(lambda: batches)
            batches = map_leaves(lambda tensor: tensor.to(self._device), batches)
        tried = self._try(batches[:most], roomy=True)
        if tried and not task.rule.pure:
            self._try_together(batches)
        # The rule must not change within a window, or in one rank alone.
        task.learns = self._batches == 1 or not (tried or task.rule.settled)
        self._adopt(sync.group.all_gather(task.rule))

    def _try_together(self, batches: list[tuple[Any, int | None]]) -> None:
        """Try small batches as one, since a sample or two show little coupling."""
        tiny = size_in_bytes([*self._step.parameters.values(), batches]) <= TINY_BYTES
        most = 8 if tiny or not self._task.rule.settled else 2
        counts = [samples or most for _, samples in batches]
        counts = counts[: bisect(list(itertools.accumulate(counts)), most)]
        if len(counts) > 1:
            with suppress(Exception):  # They may not fit each other, the user's code or memory.
                joined = join([batch for batch, _ in batches[: len(counts)]], counts)
                self._try([(joined, sum(counts))], roomy=tiny)

    def _try(self, batches: list[tuple[Any, int | None]], roomy: bool) -> bool:
        """Run the task so that it learns its rule, and undo that. Return whether it could be.

        A batch may need what the one before it left, such as a hidden state, so all share an undo.
        """
        forward, task = self._step.forward, self._task
        if task.rule is DECLARED or not task.rule.splits:
            return True
        alone = self._sync.whole_model
        with (
            norm_layers_in_eval(forward.model),
            seeded(0, self._device),
            torch.set_grad_enabled(alone),
        ):
            undo = Undo([*forward.user_code(), batches], self._device)
            if not undo.complete:
                return False
            with undo.trial():
                for batch, samples in batches:
                    batch = forward.transform(batch, True)
                    self._sync.call_model(task.probe, batch, samples, roomy and alone)
                    if task.rule is DECLARED or not task.rule.splits:
                        break
        return True

    def _adopt(self, found: list[rules.Rule]) -> None:
        task = self._task
        task.agree(found)
        self._agreed, batches = task.rule, self._batches
        checks = batches > 1 and task.rule.pure and task.rule.splits and self._joins
        checks = checks and not self._obstacle()
        task.kept_bytes = CHECKED_BYTES // batches if checks else 0
        # Outputs of different widths cannot be joined, so only their counts can check the terms.
        task.compares_counts = batches > 1 and (not checks or bool(task.rule.of_terms().others))

    def gradients(self, window: list[Any], saved: Saved) -> BatchGradients:
        """Return the loss and the gradients that all ranks' windows would have as one batch."""
        meter, found, _, outputs = self._reduced(window, saved)
        loss, weight = self._like.new_tensor([meter.loss, meter.weight]).unbind()
        ordered = {name: found[name] for name in self._step.parameters if name in found}
        return BatchGradients(ordered, loss, weight, meter.summed, meter.everything, outputs)

    def _reduced(self, window: list[Any], saved: Saved, rechecked: bool = False) -> Sums:
        rule, several = self._task.rule, len(window) * self._sync.group.world_size > 1
        if len(window) > 1 and rule is not DECLARED and rule.kind != "summed":
            check_proportions(map(self._task.samples_in, window))
        if several and (obstacle := self._obstacle()):
            self._require_decomposable(obstacle)
        if several and self._calls_once():
            with uncompiled():  # Both passes must make the same draws.
                sums, doubt = self._joined(window), self._counts_differ
        else:
            sums, pieces, losses = self._weighted(window, compiled=True)
            joins = several and bool(self._task.kept_bytes)
            doubt = not self._adds_up(pieces, losses) if joins else several and self._counts_differ
        if (whole := self._sync.reduce(self._step, sums, saved, doubt)) is not None:
            return whole
        self._step.buffers.restore(saved)
        if self._task.kept_bytes:
            self._adopt([rule._replace(pure=False)])
        elif rechecked:  # The terms' normalizers are not in proportion within this very update.
            self._adopt([rule._replace(splits=False)])
        else:
            self._find_rule(window, len(window))
            self._adopt([self._task.rule.of_terms()])
            rechecked = True
        return self._reduced(window, saved, rechecked)

    def _calls_once(self) -> bool:
        """Return whether to call the loss on the joined outputs, as one with state or draws is."""
        rule = self._task.rule
        return not self._obstacle() and (not rule.splits or (self._joins and not rule.pure))

    def _obstacle(self) -> str | None:
        """Return why the outputs cannot be joined, if that is known beforehand."""
        rule = self._task.rule
        if self._task.staged is None or rule is DECLARED:
            return "the task or the model computes it, so its outputs cannot be joined"
        if rule.reads_activations:
            return "it reads activations that the model does not return, which cannot be joined"
        if rule.by_position and not self.stacks:
            return "it goes by places in the batch, which only your collate function can join"
        return None

    def _weighted(
        self, window: list[Any], compiled: bool
    ) -> tuple[Sums, list[BatchOutputs], LossMeter]:
        """Run each micro-batch. Return their sums, and the outputs and losses that check them."""
        step, sync, meter, losses = self._step, self._sync, LossMeter(), LossMeter()
        totals: Gradients = {}
        outputs: list[Output] = []
        pieces, common, self._counts_differ = [], 1.0, False

        def record(known: tuple[float, bool], loss: Tensor, logs: dict[str, Any]) -> None:
            meter.add(loss.item(), *known, read_logs(logs))

        to_host = AsyncToHost(record, self._device, False)
        for index, batch in enumerate(window, 1):
            last, counts = index == len(window), sync.counts(batch)
            part, weight = self._micro_step(batch, totals if last else None, compiled)
            weight = self.weight_of(weight, len(window))
            if counts:
                to_host.add((weight, part.summed), part.loss, part.logs)
                outputs += part.outputs
            if self._task.kept_bytes:
                kept, loss = part.captured or (None, part.loss)
                pieces.append(BatchOutputs(kept, self._task.samples_in(batch) if counts else 0))
                losses.add(loss.item(), weight, part.summed, {"size": abs(loss.item())})
            gradients, factor = part.gradients, self._factor(weight, part.summed)
            if last:
                sync.after_last_backward(step, gradients, factor, totals)
            if not sync.whole_model:  # The loss was weighted, and shards leave no room for a copy.
                totals |= {n: totals[n].add_(g) if n in totals else g for n, g in gradients.items()}
                gradients.clear()
            elif len(window) == 1 and factor:
                totals, common = gradients, factor
            else:
                self._add(totals, gradients, factor)
                gradients.clear()
        self.batch = None
        to_host.flush()
        return Sums(meter, totals, common, outputs), pieces, losses

    def _micro_step(
        self, batch: Any, totals: Gradients | None, compiled: bool
    ) -> tuple[BatchGradients, Any]:
        """Return a micro-batch's gradients, and the weight that its output gave."""
        step = self._step
        self.batch, self._totals, self._eager = batch, totals, None
        try:
            with self._sync.micro_batch(batch, totals is not None):
                stage = step.forward_backward
                part = step.run(stage, batch) if compiled else stage(batch)
        finally:
            self._totals = None
        self._like = part.loss
        # Another eager loss than this one comes from the verification of a compiled graph.
        if self._eager is not None and self._eager[0].data_ptr() == part.loss.data_ptr():
            return part, self._eager[1]()
        weight = part.weight.item()  # Waits for the device: the backward pass was compiled too.
        return part, None if weight == math.inf else weight

    def before_backward(self, output: Output) -> Tensor:
        """Return the loss to differentiate. The step calls this unless it is being traced."""
        sync = self._sync
        if self.batch is None:
            return output.loss
        read = _reader(output.weight, output.loss.dtype)
        self._eager = output.loss.detach(), read
        if sync.reduces_in_backward:
            return sync.weigh(output, self.weight_of(read(), 1))
        if self._totals is None:
            return output.loss

        def factor() -> float:
            return self._factor(self.weight_of(read(), 1), output.reduction == "sum")

        return sync.before_last_backward(self._step, output.loss, factor, self._totals)

    def weight_of(self, weight: Any, batches: int) -> float:
        """Return the weight of the batch in the model, given what its output says."""
        if self._task.rule.others and weight is not None and weight < 0:
            weight = -weight
            self._counts_differ |= bool(self._sync.counts(self.batch))
        samples = self._task.samples_in(self.batch) if weight is None else None
        alone = batches * self._sync.group.world_size == 1
        return float(samples_for(weight, samples, alone)) * self._sync.counts(self.batch)

    def _factor(self, weight: float, summed: bool) -> float:
        return 1.0 if self._sync.reduces_in_backward or (summed and weight) else weight

    def _add(self, totals: Gradients, gradients: Gradients, factor: float) -> None:
        for name, gradient in gradients.items():
            if name in totals:
                if factor:  # The gradient of a mean over nothing may be NaN.
                    totals[name].add_(gradient, alpha=factor)
            elif gradient.is_sparse:
                totals |= {name: gradient * factor} if factor else {}
            else:
                total = torch.empty_like(self._step.parameters[name])
                totals[name] = torch.mul(gradient, factor, out=total) if factor else total.zero_()

    @torch.no_grad()
    def _adds_up(self, own: list[BatchOutputs], losses: LossMeter) -> bool:
        """Return whether the batches' losses added up to the loss of their joined outputs."""
        assert self._task.staged is not None
        ranks = self._sync.group.all_gather((own, losses.state_dict()))
        whole = LossMeter()
        for _, state in ranks:
            losses.load_state_dict(state)
            whole.add(losses.loss, losses.weight, losses.summed, losses.logs)
        if not whole.weight or not math.isfinite(whole.loss):
            return True
        pieces = gradient_cache.in_order([each for each, _ in ranks], self._device)
        try:
            outputs = gradient_cache.joined(pieces)
            loss = self._sync.call_model(self._task.staged.score, outputs).loss
        except Exception:  # They cannot be joined, or the loss takes only real batches.
            return not self._counts_differ
        size = max(whole.logs["size"], abs(whole.loss))
        return abs(loss.item() - whole.loss) <= max(100 * torch.finfo(loss.dtype).eps, 1e-12) * size

    def _joined(self, window: list[Any]) -> Sums:
        forward = self._step.forward
        if len(window) == 1:  # One pass is enough, since its graph can wait for the other ranks.

            def loss_override(outputs: Outputs) -> Output | None:
                cache = self._cache([self._piece(outputs, window[0], 1)])
                return None if cache is None else cache(outputs)

            return self._with_loss(loss_override, window)

        held = [forward.model, *forward.batch_transforms, window]
        pieces, undo = [], Undo(held, self._device)
        try:
            with undo.recording(), torch.set_grad_enabled(self._sync.whole_model):
                for batch in window:
                    with self._sync.micro_batch(batch, False):
                        outputs = self._sync.call_model(forward.outputs, batch)
                    pieces.append(self._piece(outputs, batch, len(window)))
                    del outputs
            before_loss = Undo(held, self._device)
            with torch.no_grad():  # The loss may read weights, but no backward pass follows.
                cache = self._sync.call_model(torch.enable_grad()(self._cache), pieces)
            # The second pass repeats what the model did, but not what the loss did to the model.
            after = Undo(held, self._device) if before_loss.changed() else RandomState(self._device)
        finally:
            undo.restore()
        sums = self._with_loss(cache, window)
        if cache is not None:
            after.restore()
        return sums

    def _with_loss(self, loss_override: Any, window: list[Any]) -> Sums:
        self._task.loss_override = loss_override
        try:
            return self._weighted(window, compiled=loss_override is None)[0]
        finally:
            self._task.loss_override = None

    def _piece(self, outputs: Outputs, batch: Any, batches: int) -> BatchOutputs:
        samples = self._task.samples_in(batch) if self._sync.counts(batch) else 0
        if not gradient_cache.fits(outputs, batches * self._sync.group.world_size):
            return BatchOutputs(None, samples)
        return BatchOutputs(map_leaves(torch.clone, detached(outputs)), samples)

    def _cache(self, own: list[BatchOutputs]) -> GradientCache | None:
        task, group = self._task, self._sync.group
        assert task.staged is not None
        # While it runs, a sharded model holds all-gathered copies of the step's parameters.
        both = [*self._step.parameters.values(), *self._step.forward.model.parameters()]
        trainable = [p for p in dict.fromkeys(both) if p.requires_grad]
        pieces = gradient_cache.gather(own, group, self._device)
        try:
            return GradientCache(task.staged, pieces, group, trainable, task.rule.kind == "summed")
        except BatchAxisError as obstacle:
            self._require_decomposable(f"the outputs cannot be joined: {obstacle}")
        self._joins = False
        self._adopt([task.rule])
        return None

    def _require_decomposable(self, obstacle: str) -> None:
        """Refuse to weight the batches of a loss that is not known to split."""
        rule = self._task.rule
        if rule.splits and not rule.assumed:
            return
        cause = "is neither a mean nor a sum over parts of a batch"
        if rule.assumed:
            cause = "could not be tried on parts of a batch"
        raise ModelError(
            f"The loss {cause}, so gradient accumulation and data parallelism cannot add up its "
            f"batches; and {obstacle}. Say what each batch's loss is a mean over, to average them: "
            "td.Supervised(loss, weight=...) or td.Output(loss, weight=...). For the gradient of a "
            "loss that couples samples, pass it as a loss of (prediction, target) whose tensors "
            "have a row for each sample."
        )

    def explain(self) -> str:
        """Return a line, with its line break, on a loss that was not simply weighted."""
        rule = self._task.rule
        if rule is DECLARED or self._batches == 1:
            return ""
        if self._calls_once():
            return "\nthe loss is called once on the joined outputs, and the model runs eagerly"
        if rule.settled and not rule.checked:
            return "\nthe loss could not be tried on parts of a batch, so its weight is unchecked"
        return ""

    def state_dict(self) -> dict[str, Any]:
        rule = rules.to_state(self._task.rule)
        return {"rule": rule, "windows": self._windows, "joins": self._joins}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._windows, self._joins = state["windows"], state["joins"]
        if self._task.rule is not DECLARED:
            self._adopt([rules.from_state(state["rule"])])
            self._task.learns = self._batches == 1


def _reader(weight: Any, dtype: torch.dtype) -> Callable[[], Any]:
    """Return a function that reads a loss's weight, and waits for no work that is queued later."""
    if weight is None or type(weight) is int:
        return lambda: weight
    if not isinstance(weight, Tensor):  # Rounded, as it is by a compiled step.
        weight = torch.tensor(weight, dtype=dtype, device="cpu")
    if not weight.is_cuda:
        return weight.item
    copy = weight.detach().to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(weight.device).record_event()

    def read() -> float:
        copied.synchronize()
        return copy.item()

    return read
