"""`Ensemble`: many models of one architecture, with the trainer's arguments and methods."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import nn

from treadle.callbacks.checks import checked_callbacks
from treadle.checkpoint.files import PathLike
from treadle.checkpoint.storage.run import Run
from treadle.copies import deep_copy
from treadle.data.streams import is_one_shot
from treadle.ensemble.arguments import (
    check_callbacks,
    check_models,
    each,
    member_run,
    select_rows,
    set_decay,
    with_decay,
)
from treadle.ensemble.fits import Fits
from treadle.ensemble.member import Member
from treadle.ensemble.member_state import SharedState, pairs_in
from treadle.ensemble.vmap_compatibility import alike
from treadle.errors import DataError, NonFiniteError, SettingError, TreadleWarning
from treadle.history import History
from treadle.nested import leaves, map_leaves
from treadle.optim import OneCycle, Optimizer, Scalar
from treadle.protocols import Transform
from treadle.randomness import derive_seed
from treadle.tasks.any_loss import LossFunction

if TYPE_CHECKING:
    from pandas import DataFrame

Numbers = float | Iterable[float] | None


class Ensemble:
    """Trains models of one architecture in place, as one vectorised program where it can.

    Args:
        models: The members, each with initial weights of its own.
        loss: As for a `Trainer`. It is copied for each member, as are a task and callbacks.
        lr: A learning rate, or one for each member.
        weight_decay: A weight decay, or one for each member, in place of the optimizer's own.
        seed: One from which the members' seeds are derived, or one for each member.
        callbacks: Callbacks and transforms, or a function that makes them from a member's index.
        run: A folder or a `td.Run`. The members' runs are `member-0`, `member-1`, ... inside it.
        vectorize: `False` trains the members one after another.
        **arguments: The other arguments of a `Trainer`.

    Attributes:
        trainers: Each member's own `Trainer`.
        failures: The errors of the members that diverged in the latest fit, by index.

    Under `torchrun` it needs `parallel=False`, which gives each rank its own ensemble. A parameter
    group with its own weight decay keeps it. A `callbacks` function may not give two members one
    callback that has state. A callback's change to the loss, task or transform that you passed goes
    to its member's copy. If a fit changes a closure or global that the loss reads, the members
    train in turn, each with its own values, and the last one's remain. A diverged member keeps its
    last finite weights, and `fit` raises only if all fail. With `td.SkipNonFinite`, each skips its
    own bad batches.

    The whole update is vectorized and compiled if `compile` and the optimizer allow it, and there
    is no weight average or Lookahead. Otherwise the model, loss, clipping and finite check are
    vectorized eagerly. A member whose optimizer settings can overflow trains by itself. All train
    one by one if:

    - they share a layer, or differ in anything but weights, buffers, learning rate, weight decay
      and momentum;
    - the data is not arrays or DataFrames in memory;
    - the model has hooks, branches on a tensor's value, reads its `requires_grad`, changes its own
      attributes, draws from Python's or NumPy's RNG, or uses what `vmap` refuses, such as recurrent
      layers;
    - the task has logs, phases, changing state or a `step` argument, or a schedule drives a
      `td.Scalar`;
    - a callback has `before_step`, `after_step` or `needs_output`, or a transform of batches,
      outputs or gradients holds state (`td.Standardize` aside);
    - the fit uses accumulation, mixed precision, `train_metrics`, LBFGS or `reuse_features=True`.

    On the first two batches, and then at growing intervals, one member's loss, gradients and
    buffers are compared with those of that member alone. On a mismatch all go on one by one, and
    `explain()` names the tensor. A compiled update is verified against the eager vectorized one.

    Validation, prediction and callbacks run for each member in turn, so the gain is largest for
    small models with many batches in an epoch. A stopped member still takes its part of each
    update, an epoch's `seconds` cover all members, and memory holds all their activations at once.

    >>> x = torch.linspace(-1, 1, 64)[:, None]
    >>> models = [nn.Linear(1, 1) for _ in range(3)]
    >>> ensemble = Ensemble(models, nn.MSELoss(), optimizer="sgd", lr=[0.3, 0.4, 0.5], seed=0)
    >>> histories = ensemble.fit((x, 3 * x + 1), epochs=20, batch_size=16, progress=False)
    >>> ensemble.predict(torch.tensor([[2.0]])).round(3)
    array([[7.]], dtype=float32)
    """

    def __init__(
        self,
        models: Iterable[nn.Module],
        loss: LossFunction | None = None,
        *,
        lr: Numbers = None,
        weight_decay: Numbers = None,
        seed: int | Iterable[int] | None = None,
        callbacks: Any = (),
        run: Run | PathLike | None = None,
        vectorize: bool = True,
        **arguments: Any,
    ) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        many = distributed or int(os.environ.get("WORLD_SIZE", "1")) > 1
        if many and arguments.get("parallel") is not False:
            raise SettingError(
                "An Ensemble runs in one process, but this is one of several. Start the script "
                "with python, not torchrun, or pass parallel=False for an ensemble on each rank."
            )
        members = check_models(models, arguments.get("optimizer"))
        count = len(members)
        seeds, decays = each("seed", seed, count), each("weight_decay", weight_decay, count)
        if isinstance(seed, int | np.integer):
            seeds = [derive_seed(int(seed), "member", at) % 2**31 for at in range(count)]
        self.vectorize = vectorize
        self.failures: dict[int, NonFiniteError] = {}
        self.trainers: list[Member] = []
        # For each member, the memo of its copies of the loss, the transforms and the Scalars.
        self._memos: list[dict[int, Any]] = [{} for _ in members]
        self._explanation = "no fit has run yet"
        callbacks = list(callbacks) if isinstance(callbacks, Iterator) else callbacks
        if isinstance(arguments.get("metrics"), Iterator):
            arguments["metrics"] = list(arguments["metrics"])
        arguments |= {"loss": loss, "callbacks": callbacks}
        copies = self._for_each(arguments)
        self._given = {"loss": loss, "task": arguments.get("task")} | _transforms_in(arguments)
        for at, (own, rate) in enumerate(zip(copies, each("lr", lr, count), strict=True)):
            decay = decays[at]
            if decay is not None and isinstance(own.get("optimizer"), Optimizer):
                own["optimizer"], decay = with_decay(own["optimizer"], decay), None
            trainer = Member(members[at], lr=rate, seed=seeds[at], run=member_run(run, at), **own)
            if decay is not None:
                set_decay(trainer.optimizer, decay)
            self.trainers.append(trainer)

    def _for_each(self, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        copies = [self._copied(at, arguments) for at in range(len(self._memos))]
        check_callbacks([own.get("callbacks", []) for own in copies])
        return copies

    def _copied(self, at: int, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments, with one member's own copy of whatever may hold state."""
        names = {"loss", "task", "metrics", "clip", "callbacks", "schedule"} & arguments.keys()
        made = {}
        if callable(maker := arguments.get("callbacks")) and not hasattr(maker, "before_fit"):
            made, names = {"callbacks": checked_callbacks(maker(at))}, names - {"callbacks"}
        kept, schedule = self._memos[at], arguments.get("schedule")
        # A Scalar that a task reads must stay the one that the schedule drives.
        driven = {id(key): key for key in schedule} if isinstance(schedule, Mapping) else {}
        try:
            for name in ("loss", "task", "clip"):
                deep_copy(arguments.get(name), kept)
            deep_copy(_transforms_in(arguments), kept)
            memo = driven | kept
            copies = {name: deep_copy(arguments[name], memo) for name in sorted(names)}
        except (TypeError, RuntimeError) as error:
            raise SettingError(
                f"Each member needs its own {', '.join(sorted(names))}, but copying failed: "
                f"{error}. Callbacks can be made for each: callbacks=lambda member: [...]."
            ) from error
        for item in memo.get(id(memo), ()):
            if isinstance(item, Scalar):
                kept[id(item)] = memo[id(item)]
                kept.setdefault(id(kept), []).append(item)
        return arguments | copies | made

    @property
    def models(self) -> list[nn.Module]:
        """The models that were given."""
        return [trainer.model for trainer in self.trainers]

    @property
    def histories(self) -> list[History]:
        """Each member's `History` of every fit so far."""
        return [trainer.history for trainer in self.trainers]

    @property
    def healthy(self) -> list[int]:
        """The indices of the members that did not diverge in the latest fit."""
        return [at for at in range(len(self.trainers)) if at not in self.failures]

    def explain(self) -> str:
        """Say how the latest fit trained the members, and why."""
        return self._explanation

    def fit(
        self,
        train: Any,
        valid: Any = None,
        *,
        rows: Sequence[Any] | None = None,
        valid_rows: Sequence[Any] | None = None,
        lr: Numbers = None,
        progress: bool = True,
        **arguments: Any,
    ) -> list[History]:
        """Train every member. One that diverges stops, with a warning, and the others go on.

        Args:
            train: As for `Trainer.fit`.
            valid: Data to score every member on after each epoch.
            rows: For each member, the rows of `train` that it trains on: indices or a mask.
            valid_rows: For each member, the rows of `train` that it is scored on.
            lr: A learning rate for this call only, or one for each member.
            progress: Whether to show a bar in a terminal.
            **arguments: The other arguments of `Trainer.fit`.

        Returns:
            Each member's `History`.

        Indices in `rows` may repeat, and members may have different numbers of them.

        >>> x = torch.randn(8, 1)
        >>> ensemble = Ensemble([nn.Linear(1, 1), nn.Linear(1, 1)], nn.MSELoss())
        >>> halves = [range(4), range(4, 8)]
        >>> histories = ensemble.fit((x, 2 * x), rows=halves, epochs=3, progress=False)
        >>> [len(history.rows) for history in histories]
        [3, 3]
        """
        count = len(self.trainers)
        if valid is not None and valid_rows is not None:
            raise SettingError("Both valid and valid_rows are given. Pass one.")
        if is_one_shot(train) or is_one_shot(valid):
            raise DataError(
                "A generator can be read only once, but every member needs the data. Pass "
                "something re-iterable, such as arrays, a list or a DataLoader."
            )
        if isinstance(arguments.get("callbacks"), Iterator):
            arguments["callbacks"] = list(arguments["callbacks"])
        trains = [train] * count if rows is None else select_rows(train, rows, "rows", count)
        valids = [valid] * count
        if valid_rows is not None:
            valids = select_rows(train, valid_rows, "valid_rows", count)
        copies = self._for_each(arguments)
        calls = [
            copies[at] | {"train": trains[at], "valid": valids[at], "lr": rate, "progress": False}
            for at, rate in enumerate(each("lr", lr, count))
        ]
        for trainer, memo in zip(self.trainers, self._memos, strict=True):
            trainer.mirror(pairs := pairs_in(memo))
        given = self._given | _transforms_in(arguments)
        fits = Fits(self.trainers, calls, progress, SharedState(given, self.models, pairs))
        try:
            if reason := self._why_sequential(arguments):
                fits.run_sequentially(reason)
            else:
                fits.run_vectorized()
        finally:
            self.failures, self._explanation = fits.failures, fits.explanation
        if len(self.failures) == count:
            raise self.failures[0]
        for at, error in sorted(self.failures.items()):
            message = f"Member {at} diverged, and is left out of predictions. {error}"
            warnings.warn(message, TreadleWarning, stacklevel=2)
        return self.histories

    def fit_one_cycle(
        self, train: Any, valid: Any = None, *, pct_start: float = 0.3, **arguments: Any
    ) -> list[History]:
        """Run `fit` under a one-cycle schedule that peaks at each member's learning rate.

        Args:
            train, valid: As for `fit`.
            pct_start: The fraction of the updates during which the learning rate rises.
            **arguments: The other arguments of `fit`, except `schedule`.

        Returns:
            Each member's `History`.
        """
        if "schedule" in arguments:
            raise SettingError("fit_one_cycle brings its own schedule. To pass one, call fit.")
        return self.fit(train, valid, schedule=OneCycle(pct_start=pct_start), **arguments)

    def _why_sequential(self, arguments: dict[str, Any]) -> str | None:
        schedule = arguments.get("schedule")
        if not self.vectorize:
            return "vectorize=False"
        if len(self.trainers) == 1:
            return "there is one member"
        layers = [id(module) for model in self.models for module in model.modules()]
        if len(set(layers)) < len(layers):  # The end of one's fit would set the others' modes.
            return "the members share a layer"
        if isinstance(schedule, Mapping) and any(isinstance(key, Scalar) for key in schedule):
            return "a schedule drives a td.Scalar"
        return "reuse_features=True" if arguments.get("reuse_features") is True else None

    def evaluate(self, data: Any, **arguments: Any) -> "DataFrame":
        """Return `Trainer.evaluate`'s results as a DataFrame, with a row for each member.

        Args:
            data: As for `Trainer.evaluate`.
            **arguments: The other arguments of `Trainer.evaluate`.

        >>> ensemble = Ensemble([nn.Linear(1, 1), nn.Linear(1, 1)], nn.MSELoss())
        >>> ensemble.evaluate((torch.ones(4, 1), torch.ones(4, 1)))["loss"].shape
        (2,)
        """
        import pandas as pd

        data = list(data) if isinstance(data, Iterator) else data
        table = pd.DataFrame([trainer.evaluate(data, **arguments) for trainer in self.trainers])
        return table.rename_axis("member")

    def predict(
        self, data: Any, *, reduce: Literal["mean", "std"] | None = "mean", **arguments: Any
    ) -> Any:
        """Return the members' outputs, as NumPy arrays in the structure that the model returns.

        Args:
            data: As for `Trainer.predict`.
            reduce: `"mean"` or `"std"` (the population's) over the members that did not diverge;
                or `None` for every member, along a new first axis.
            **arguments: The other arguments of `Trainer.predict`.

        >>> ensemble = Ensemble([nn.Linear(1, 3), nn.Linear(1, 3)], nn.MSELoss())
        >>> ensemble.predict(torch.ones(4, 1), reduce=None).shape
        (2, 4, 3)
        """
        if reduce not in ("mean", "std", None):
            raise SettingError(f"reduce={reduce!r} is unknown. Pass 'mean', 'std' or None.")
        data = list(data) if isinstance(data, Iterator) else data
        chosen = self.trainers if reduce is None else [self.trainers[at] for at in self.healthy]
        if not chosen:
            raise NonFiniteError("Every member diverged in the latest fit. Try a lower lr.")
        results = [trainer.predict(data, **arguments) for trainer in chosen]
        targets = results[0][1] if arguments.get("with_targets") else None
        if targets is not None:
            if not all(alike(theirs, targets) for _, theirs in results):
                raise DataError("`data` gave the members different orders. Pass shuffle=False.")
            results = [predictions for predictions, _ in results]
        joined = join_arrays(results, np.stack)
        if reduce is not None:
            joined = map_leaves(lambda array: getattr(array, reduce)(axis=0), joined, np.ndarray)
        return joined if targets is None else (joined, targets)

    def state_dict(self) -> dict[str, Any]:
        """Return every member's whole state. Tensors are live: copy them to keep them."""
        failures = {str(at): str(error) for at, error in self.failures.items()}
        return {"members": [each.state_dict() for each in self.trainers], "failures": failures}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore every member from `state`, which `state_dict` returned."""
        states = each("The state's members", state["members"], len(self.trainers))
        for trainer, own in zip(self.trainers, states, strict=True):
            trainer.load_state_dict(own)
        self.failures = {int(at): NonFiniteError(text) for at, text in state["failures"].items()}


def _transforms_in(arguments: dict[str, Any]) -> dict[str, Transform]:
    return {str(id(each)): each for each in leaves(arguments.get("callbacks"), Transform)}


def join_arrays(results: Sequence[Any], join: Callable[[Any], Any]) -> Any:
    """Return the structure that `results` share, with `join` of their arrays in each place."""
    columns = zip(*[leaves(result, np.ndarray) for result in results], strict=True)
    return map_leaves(lambda _: join(next(columns)), results[0], np.ndarray)
