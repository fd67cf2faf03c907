"""Feature caching: run a frozen backbone once for each row of a fit, if that is exact.

The backbone is the largest frozen module, or series of modules each feeding the next, that takes
its input straight from the batch. Training and validation rows are cached. Batches, their order and
the model's keys do not change, and results differ only where a kernel's rounding depends on the
batch size.

Reuse always needs arrays or DataFrames in memory, in one process, and no lazy layers left to
initialize. The backbone must get the batch's own tensors unchanged, and return a row for each
sample. The features must fit in `feature_memory`, by default 1 GiB of CPU memory, if need be
without the outputs that the model does not use. With `reuse_features=True`, these conditions are
errors, and you vouch for those that `"auto"` also checks:

- The fit has more than one epoch, its task is `td.Supervised`, and no transform touches batches or
  weights.
- There is no callback or schedule of your own, and no scheduled `td.Scalar`.
- No module has a forward hook, or holds an iterator, a file or a thread.
- The backbone is in eval mode, draws no random numbers and changes no state.
- The model's output on a whole batch is the same with cached features, in train and eval mode.
- A row's cached features equal recomputed ones: in a batch of other rows, for four rows alone, and
  for the first batch of every epoch.

The checks' extra calls of the model are undone. A batch that was changed in place goes through the
real backbone. Reuse ends when the backbone is unfrozen, and under `"auto"` when its weights,
buffers, modes, hooks or plain attributes change, or a comparison fails.
"""

import sys
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from treadle.data.memory import MemorySource
from treadle.engine.events import overriding
from treadle.engine.loop import Loop
from treadle.errors import SettingError
from treadle.internals import has_forward_hooks, version
from treadle.introspection import is_treadles
from treadle.nested import leaves, map_leaves
from treadle.optim import checks, needs_closure
from treadle.optim.scalar import Scalar
from treadle.protocols import Callback, TrainerView
from treadle.tasks.supervised import Supervised
from treadle.transfer.backbone_search import BackboneSearch, NoReuse
from treadle.transfer.change_detector import ChangeDetector
from treadle.transfer.features import FeatureCache, IndexedSource

ReuseSetting = bool | Literal["auto"]
FEATURE_MEMORY = 2**30
# A transform with one of these can change what the backbone sees, or what it is.
INTERFERING_HOOKS = ("on_batch", "after_update", "evaluation_weights")
SINGLE_ROW_CHECKS = 4


def reuse_for(loop: Loop, setting: ReuseSetting, limit: int) -> "FeatureReuse | None":
    """Return the callback that caches features in this fit, or `None` if nothing is frozen."""
    if not isinstance(setting, bool) and setting != "auto":
        raise SettingError(f"reuse_features={setting!r} is unknown. Pass True, False or 'auto'.")
    limit = int(checks.number("feature_memory", limit))
    if setting is not True and not _frozen(loop.parts.model):
        return None
    return FeatureReuse(loop, setting, limit)


class FeatureReuse(Callback):
    """Caches features for one fit, from its first update, when a resume has loaded the weights.

    Under `"auto"` no user code runs between updates, and each epoch's first batch also goes
    through the real backbone, to be compared with the cache.

    While it has a `before_step` hook, the engine never replays a compiled graph on a batch's bare
    tensors, which would lose their tags.
    """

    order = sys.maxsize  # After any callback that could change the model.

    def __init__(self, loop: Loop, setting: ReuseSetting, limit: int) -> None:
        self._loop, self._parts = loop, loop.parts
        self._forced = setting is True
        self._limit = limit
        self._frozen = _frozen(loop.parts.model)
        self._note = "features not reused: no update has been made"
        self._disabled = False
        self._train: FeatureCache | None = None
        self._valid: dict[str, FeatureCache] = {}
        self._waiting: deque[tuple[Any, Tensor, list[int]]] = deque(maxlen=loop.parts.accumulate)
        self._first_batch: tuple[Any, Tensor] | None = None  # This epoch's, until checked.
        self._exits = ExitStack()
        try:
            self._check_settings(setting)
        except NoReuse as reason:
            self._disable(reason, self._forced)
            return
        self._data = cast(MemorySource, loop.source)
        loop.source = IndexedSource(self._data, self._on_train_batch)
        sources = loop.validation.sources
        for name, source in sources.items():
            if type(source) is MemorySource:
                sources[name] = IndexedSource(source, partial(self._on_valid_batch, name))

    def explain(self) -> str:
        """Return whether features are reused, or why not, as a line for `trainer.explain()`."""
        return self._note

    def before_step(self, trainer: TrainerView) -> None:
        self._start_or_recheck()
        while self._train is not None and self._waiting:
            batch, rows, versions = self._waiting.popleft()
            if versions == list(map(version, leaves(batch))):
                self._chain.tag(batch, self._train.of(rows))

    def before_evaluate(self, trainer: TrainerView) -> None:
        if trainer.state.stage == "valid" and not self._disabled:
            self._start_or_recheck()

    def after_fit(self, trainer: TrainerView) -> None:
        self._release()

    def state_dict(self) -> dict[str, Any]:
        return {"declined": self._disabled, "note": self._note}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self._disabled and not (self._forced and state["declined"]):
            if state["declined"]:  # A resumed fit must match the uninterrupted one.
                self._disable(NoReuse())
            self._note = state["note"]

    def _check_settings(self, setting: ReuseSetting) -> None:
        loop, plan = self._loop, self._loop.plan
        if setting is False:
            raise NoReuse("reuse_features=False")
        if not self._frozen:
            raise NoReuse("nothing is frozen")
        if loop.parts.group.world_size > 1:
            raise NoReuse("each rank would need the features of every row")
        if type(loop.source) is not MemorySource:
            raise NoReuse("`train` is not arrays in memory, so its rows may vary")
        if not self._forced and (plan.steps or 0) <= (plan.steps_per_epoch or 0):
            raise NoReuse("the fit reads each row only once")

    def _check_parts(self) -> None:
        parts = self._parts
        if _frozen(parts.model) != self._frozen:
            raise NoReuse("a callback has changed what is frozen")
        if any(map(nn.parameter.is_lazy, parts.model.parameters())):
            raise NoReuse("the model has lazy layers, which are not initialized yet")
        if self._forced:
            return
        for callback in parts.events.callbacks:
            if not is_treadles(type(callback)):
                raise NoReuse(f"the callback {type(callback).__name__} may change the model")
        schedule = self._loop.settings.schedule
        driven = schedule if isinstance(schedule, Mapping) else ()
        if self._loop.schedulers.calls_user_code or any(isinstance(key, Scalar) for key in driven):
            raise NoReuse("the schedule may change what the model reads")
        if type(parts.task) is not Supervised:
            raise NoReuse("a task of your own may vary what the model sees")
        for method in INTERFERING_HOOKS:
            for transform in overriding(parts.events.transforms, method):
                raise NoReuse(f"the transform {type(transform).__name__} has {method}")
        for name, module in parts.model.named_modules():
            if has_forward_hooks(module):
                raise NoReuse(f"{name or 'the model'!r} has a forward hook")

    def _start_or_recheck(self) -> None:
        starting = self._train is None
        try:
            if starting:
                self._start()
            self._check_unchanged()
        except NoReuse as reason:
            since = "" if starting else f"after step {self._parts.status.step}, "
            self._disable(NoReuse(f"{since}{reason}"), self._forced and starting)
        except Exception as error:  # If the model is at fault, the update raises it again.
            self._disable(NoReuse(f"trying the model raised {error!r:.200}"), self._forced)

    def _start(self) -> None:
        self._check_parts()
        first = self._data.peek()
        valid = {
            name: each.source
            for name, each in self._loop.validation.sources.items()
            if isinstance(each, IndexedSource) and _layout(each.source.peek()) == _layout(first)
        }
        sets = [self._data, *valid.values()]
        search = BackboneSearch(self._loop.forward, first, self._parts.device, self._forced)
        chain, kept = search.choose(sum(each.samples or 0 for each in sets), self._limit)
        self._search, self._chain = search, chain
        with search.require_pure(chain):
            stored = [FeatureCache(each, partial(search.compute, chain), kept) for each in sets]
            for each, features in () if self._forced else zip(sets, stored, strict=True):
                self._check_independence(each, features)
        self._train, self._valid = stored[0], dict(zip(valid, stored[1:], strict=True))
        self._detector = ChangeDetector(chain.modules, needs_closure(self._parts.optimizer))
        self._exits.enter_context(chain.overridden())
        size = sum(features.size for features in stored)
        self._note = f"features of {chain} computed once and reused ({size / 2**20:.1f} MiB)"

    def _check_unchanged(self) -> None:
        if self._forced:  # The user vouches for the rest, but an unfrozen weight must train.
            if any(p.requires_grad for module in self._chain.modules for p in module.parameters()):
                raise NoReuse(f"{self._chain} was unfrozen")
            return
        if self._detector.has_changed():
            raise NoReuse(f"{self._chain} was changed")
        if self._first_batch is not None and self._train is not None:
            (batch, rows), self._first_batch = self._first_batch, None
            self._compare(self._train, batch, rows)

    def _check_independence(self, data: MemorySource, features: FeatureCache) -> None:
        """Recompute some rows in a different batch from the one they were cached in, and alone."""
        generator = torch.Generator().manual_seed(0)
        chosen = torch.randperm(data.order.rows, generator=generator)[: data.order.size]
        for rows in (chosen, *chosen[:SINGLE_ROW_CHECKS].split(1)):
            self._compare(features, data.take(rows), rows)

    def _compare(self, features: FeatureCache, batch: Any, rows: Tensor) -> None:
        output = self._search.compute(self._chain, map_leaves(torch.clone, batch))
        if not features.agree(rows, output, self._search.rounding):
            raise NoReuse(
                f"a row's output from {self._chain} depends on the rest of its batch, or changes"
            )

    def _on_train_batch(self, batch: Any, rows: Tensor) -> None:
        if not self._disabled:  # Callbacks see the batch before its features are attached.
            self._waiting.append((batch, rows, list(map(version, leaves(batch)))))
            if self._first_batch is None and not self._loop.position.batches:
                self._first_batch = batch, rows

    def _on_valid_batch(self, name: str, batch: Any, rows: Tensor) -> None:
        if name in self._valid:
            self._chain.tag(batch, self._valid[name].of(rows))

    def _disable(self, reason: NoReuse, is_error: bool = False) -> None:
        if is_error:
            raise SettingError(f"reuse_features=True, but {reason}. Change that, or pass 'auto'.")
        self._disabled, self._note = True, f"features not reused: {reason}"
        self.every = sys.maxsize  # No more step hooks.
        self._release()

    def _release(self) -> None:
        self._exits.close()
        self._waiting.clear()
        self._train, self._valid, self._first_batch = None, {}, None


def _frozen(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if not parameter.requires_grad]


def _layout(batch: Any) -> str:
    """Describe a batch's structure and the shape of its rows."""
    return repr(map_leaves(lambda tensor: (tensor.shape[1:], tensor.dtype), batch))
