"""Find the largest frozen backbone whose output can be cached, by trials on a real batch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from treadle.engine.forward import Forward
from treadle.internals import version
from treadle.internals.switching import in_eval_mode
from treadle.model.modes import is_frozen
from treadle.nested import leaves, map_leaves
from treadle.randomness import seeded
from treadle.tasks.supervised import Supervised
from treadle.transfer.chain import Chain, Dropped, Slot, is_plain
from treadle.undo import Undo


class NoReuse(Exception):
    """Features cannot be reused. The message is the reason that `trainer.explain()` shows."""


def is_close(found: Any, wanted: Any, tolerance: float) -> bool:
    """Return whether the tensors in two results agree, relative to each one's largest value."""
    ours, theirs = leaves(found), leaves(wanted)
    if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
        return False
    for one, other in zip(ours, theirs, strict=True):
        inexact = other.is_floating_point() and other.numel()
        scale = float(other.detach().nan_to_num(0, 0, 0).abs().max()) if inexact else 0.0
        if not torch.allclose(one, other, rtol=0, atol=tolerance * scale, equal_nan=True):
            return False
    return True


def with_tensors(structure: Any, tensors: list[Any]) -> Any:
    """Return `structure` with these in place of its tensors."""
    remaining = iter(tensors)
    return map_leaves(lambda _: next(remaining), structure)


class BackboneSearch:
    """Runs the model on one batch, with and without cached features, and undoes each call.

    Args:
        forced: Whether the user vouches that the result is the same (`reuse_features=True`).
    """

    def __init__(self, forward: Forward, batch: Any, device: torch.device, forced: bool) -> None:
        self._forward = forward
        self._model = forward.model
        self._batch = batch
        self._device = device
        self._forced = forced
        self._references: dict[bool, Any] = {}
        # Kernels for other batch sizes round differently, and on a GPU may use TF32.
        coarsest = max(
            (torch.finfo(p.dtype).eps for p in self._model.parameters() if p.is_floating_point()),
            default=0.0,
        )
        self.rounding = 1e3 * max(coarsest, 1e-12) if device.type == "cpu" else 5e-3
        if forward.precision.name != "fp32" or coarsest > torch.finfo(torch.float32).eps:
            self.rounding = 0.05

    def choose(self, rows: int, limit: int) -> tuple[Chain, list[bool]]:
        """Return the chain to cache for `rows` rows, and which tensors of its output to keep."""
        chains = [
            chain.prefix(length)
            for chain in self._trace_chains()
            for length in range(len(chain.modules), 0, -1)
        ]
        reasons = []
        for chain in sorted(filter(_size, chains), key=_size, reverse=True):
            try:
                return chain, self._outputs_to_cache(chain, rows, limit)
            except NoReuse as reason:
                reasons.append(str(reason))
        reasons.append("no frozen module takes its input straight from the batch")
        raise NoReuse(reasons[0])

    def compute(self, chain: Chain, batch: Any) -> Any:
        """Return the chain's output, as the model would get it."""
        with torch.no_grad(), self._forward.precision.autocast():
            return chain.compute(batch)

    @contextmanager
    def require_pure(self, chain: Chain) -> Iterator[None]:
        """Raise `NoReuse` if the chain draws random numbers or changes state in the block."""
        undo = Undo(chain.modules, self._device)
        with undo.trial():
            yield
            if not self._forced and undo.drew():
                raise NoReuse(f"{chain} draws random numbers")
            if not self._forced and undo.changed():
                raise NoReuse(f"{chain} changes state when it is called")

    def _run(self, batch: Any, training: bool, context: AbstractContextManager[Any]) -> Any:
        """Return the model's output. The loss may have state, so it is skipped if possible."""
        forward, task = self._forward, self._forward.task
        undo = Undo([self._model, task, forward.batch_transforms], self._device)
        if not undo.complete and not self._forced:
            raise NoReuse("the model holds an iterator, a file or a thread, so it cannot be tried")
        mode = nullcontext() if training else in_eval_mode(self._model)
        with undo.trial(), seeded(0, self._device), context, torch.set_grad_enabled(training), mode:
            if type(task) is not Supervised or forward.batch_transforms:
                return forward(batch, training)
            inputs = batch if task.loss is None else task.split(batch)[0]
            with forward.precision.autocast():
                return task.call(self._model, inputs, forward.model_kwargs)

    def _fresh_batch(self) -> Any:
        return map_leaves(torch.clone, self._batch)

    def _trace_chains(self) -> list[Chain]:
        """Run the model once, and link the outermost calls of its frozen modules into chains."""
        batch = self._fresh_batch()
        tensors = leaves(batch)
        slots = {id(tensor): Slot(at) for at, tensor in enumerate(tensors)}
        names = {m: name for name, m in self._model.named_modules() if name and self._is_fixed(m)}
        if not any(list(module.parameters()) for module in names):
            raise NoReuse("no frozen module is in eval mode, as those that freeze() freezes are")
        chains: list[Chain] = []
        ends: dict[int, Chain] = {}  # By the id of the output that each has reached.
        outputs = []  # Holding them keeps their ids from being reused.
        depth = 0

        def enter(*_: Any) -> None:
            nonlocal depth
            depth += 1

        def leave(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            nonlocal depth
            depth -= 1
            if depth:
                return
            given = leaves((args, kwargs))
            if len(args) == 1 and not kwargs and id(args[0]) in ends:
                chain = ends.pop(id(args[0]))
            elif given and is_plain((args, kwargs)) and all(id(t) in slots for t in given):
                chain = Chain([], [], *map_leaves(lambda t: slots[id(t)], (args, kwargs)))
                chains.append(chain)
            else:
                return
            chain.names.append(names[module])
            chain.modules.append(module)
            ends[id(output)] = chain
            outputs.append(output)

        @contextmanager
        def hooked() -> Iterator[None]:
            with ExitStack() as hooks:
                for module in names:
                    hooks.enter_context(module.register_forward_pre_hook(enter))
                    hooks.enter_context(module.register_forward_hook(leave, with_kwargs=True))
                yield

        versions = list(map(version, tensors))
        self._references[True] = self._run(batch, True, hooked())
        if versions != list(map(version, tensors)) or any(t.requires_grad for t in tensors):
            raise NoReuse("the model changes its input in place")
        self._references[False] = self._run(self._fresh_batch(), False, nullcontext())
        return chains

    def _is_fixed(self, module: nn.Module) -> bool:
        # The user may vouch for a frozen module in train mode, but a head's dropout is not one.
        vouched = self._forced and is_frozen(module)
        return (
            not any(parameter.requires_grad for parameter in module.parameters())
            and not any("forward" in vars(part) for part in module.modules())
            and (vouched or not any(part.training for part in module.modules()))
        )

    def _outputs_to_cache(self, chain: Chain, rows: int, limit: int) -> list[bool]:
        with self.require_pure(chain):
            output = self.compute(chain, self._fresh_batch())
        tensors, probed = leaves(output), len(leaves(self._batch)[0])
        by_row = all(t.layout is torch.strided and t.shape[:1] == (probed,) for t in tensors)
        if not tensors or not by_row or not is_plain(output):
            raise NoReuse(f"the output of {chain} is not tensors with a row for each sample")

        def suffices(kept: list[bool]) -> bool:
            pairs = zip(tensors, kept, strict=True)
            stored = [tensor.contiguous() if keep else Dropped() for tensor, keep in pairs]
            return self._same_output(chain, with_tensors(output, stored))

        def needed() -> int:
            return rows * sum(t[0].nbytes for t, k in zip(tensors, kept, strict=True) if k)

        kept = [True] * len(tensors)
        if not suffices(kept):
            raise NoReuse(f"the model's output is not the same with stored features of {chain}")
        for at in sorted(range(len(tensors)), key=lambda at: -tensors[at].nbytes):
            if needed() > limit:
                kept[at] = False
                kept[at] = not suffices(kept)
        if needed() > limit:
            raise NoReuse(
                f"the features of {chain} need {needed():,} bytes, and feature_memory is {limit:,}"
            )
        return kept

    def _same_output(self, chain: Chain, features: Any) -> bool:
        for training, wanted in self._references.items():
            batch = self._fresh_batch()
            chain.tag(batch, features)
            try:
                found = self._run(batch, training, chain.overridden())
            except Exception:  # The model used a result that was not cached.
                return False
            if not is_close(found, wanted, 1e30 if self._forced else self.rounding):
                return False
        return True


def _size(chain: Chain) -> int:
    return sum(parameter.numel() for module in chain.modules for parameter in module.parameters())
