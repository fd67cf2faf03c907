"""`CompiledRunner`: choose how much of the step is compiled, and fall back when that fails.

| Tier | Stages compiled |
|---|---|
| step | `update`; with accumulation or many ranks, `forward_backward` and `optimizer_step` |
| model | `compute_loss`, which autograd differentiates; the optimizer is eager |
| regions | None: a `RegionsTier` compiles what lies between the graph breaks |
| eager | None |

Dynamo's guards are skipped while nothing can have changed: the trace had no side effects and read
nothing that the loop changes, the data is in memory, and no user code has run.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch

from treadle import internals
from treadle.compile import cost_model
from treadle.compile.backends import device_obstacle
from treadle.compile.dynamic_shapes import ShapePolicy
from treadle.compile.eager_products import FastProducts, may_pay
from treadle.compile.errors import BrokenCompiler, CannotCompile, KeepsChanging, Mismatch
from treadle.compile.function import CompiledFunction, verified
from treadle.compile.program import Program, Programs, UnguardedCall
from treadle.compile.regions_tier import TITLE, RegionsTier
from treadle.engine.runner import CompileSetting, StepRunner, Tier
from treadle.engine.step import Step, StepResult
from treadle.errors import TreadleError
from treadle.nested import leaves
from treadle.optim.functional import place_counts
from treadle.optim.overflow import overflow_risk
from treadle.protocols import Output

Stage = Callable[..., Any]
TITLES = {
    "step": "whole step compiled",
    "model": "model and loss compiled, eager optimizer",
    "regions": TITLE,
    "eager": "eager",
}
log = logging.getLogger("treadle")


class CompiledRunner(StepRunner):
    """Runs a fit's updates in the fastest tier that is right for them.

    The first update is always eager. It creates the optimizer's state and any lazy parameters,
    feeds the cost model, and gives a plain traceback for bad input.

    Attributes:
        reason: Why this is the tier.
        obstacle: Why nothing can be compiled, if a subclass knows of a reason.
        break_even: Updates from which compiling pays; `None` until the first has been measured.
        functions: The compiled functions of this tier, by the stage that each replaces.
    """

    # Whether `forward_backward` and `optimizer_step` are always compiled apart.
    two_stage = False
    # If set, the graph of `compute_loss` is split so that DDP can all-reduce such buckets early.
    bucket_bytes: int | None = None

    def __init__(self, step: Step, setting: CompileSetting, programs: Programs) -> None:
        super().__init__(step)
        self.setting, self.programs, self.shapes = setting, programs, ShapePolicy()
        self._unguarded: UnguardedCall | None = None  # Of the whole update.
        self._stages: tuple[Stage, ...] = ()
        self._tier: Tier = "eager"
        self.reason = "compile=False" if setting is False else "no update has been made yet"
        self.obstacle: str | None = None
        self.break_even: int | None = None
        self.functions: dict[Any, CompiledFunction] = {}
        self._chosen, self._pure = setting is False, False
        self._regions = RegionsTier(step, programs, self._compile, self._refresh_optimizer)
        self._model_pays = True
        self._planned: tuple[int, int] | None = None  # What the latest decision went by.
        self._unused: set[str] = set()  # Parameters that an eager update gave no gradient.
        self._eager_for_now = self._skips_guards = self._fell = False
        # Whether eager updates use oneDNN. The first shows whether that pays.
        self._fast_products = None if setting and may_pay(step.forward.model) else False
        step.dispatch = self._run
        if setting is not False:
            step.forward_hooks.append(self._estimate)

    @property
    def tier(self) -> Tier:
        return self._tier

    @property
    def pure(self) -> bool:
        """Whether the latest update was one graph, and no graph has an effect in Python.

        The next batch may run any graph that has been verified.
        """
        programs = (each for each in self.programs.values() if isinstance(each, Program))
        return self._pure and not any(each.may_have_effects for each in programs)

    def _estimate(self, output: Output) -> None:
        if self.break_even is None:
            step = self.step
            work = cost_model.work_behind(output.loss, step.forward.model)
            self.break_even = cost_model.break_even(work, step.device, step.accumulate)

    def explain(self) -> str:
        if self._tier == "regions":
            tier = self._regions.explain(self.reason)
        else:
            tier = f"{TITLES[self._tier]}: {self.reason}{verified(self.functions.values())}"
        return tier + self.step.accumulation.explain()

    def update(self, window: list[Any], disturbed: bool, new_epoch: bool = False) -> StepResult:
        disturbed |= self.step.accumulation.check_loss(window, self._tier != "eager", new_epoch)
        try:
            return self._update(window, disturbed)
        except RuntimeError as error:
            if self._tier in ("regions", "eager") or isinstance(error, TreadleError):
                raise
            failure = error
        self._raise_eagerly(window)
        raise failure

    def _raise_eagerly(self, window: list[Any]) -> None:
        """A kernel's error says little, and the eager one says where."""
        saved = self.step.buffers.save()
        try:
            for batch in window:
                self.step.forward(batch, True)
        finally:
            self.step.buffers.restore(saved)

    def _update(self, window: list[Any], disturbed: bool) -> StepResult:
        step, unguarded = self.step, self._unguarded
        # The hot path. The rest would come to the same call, but slows a small update.
        if unguarded and not disturbed and unguarded.accepts(tensors := leaves(window[0])):
            step.traceable.read_groups()  # type: ignore[union-attr]
            return unguarded.run(tensors)
        functions = self.functions.values()
        # Kept outputs go to metrics, which may be the user's code.
        self._skips_guards = self._tier == "step" and not disturbed and not step.keep_outputs
        self._unguarded, self._pure, self._eager_for_now = None, False, False
        if self._skips_guards and functions and all(each.unguarded for each in functions):
            step.traceable.read_groups()  # type: ignore[union-attr]
        else:
            self._prepare()
        result: StepResult = self._run(step.update, window)
        if self._tier == "regions" and self._regions.obstacle:
            self.fall_back("eager", self._regions.obstacle)
        if self._fell:  # One line, even for a fallback through two tiers.
            self._fell = False
            log.warning("treadle: %s", self.explain())
        if self._eager_for_now and result.numbers[0]:
            self._unused = self._refresh_optimizer()
        return result

    def plan(self, updates: int) -> None:
        if self._chosen or self.break_even is None or self._planned == (updates, self.break_even):
            return
        self._planned = updates, self.break_even
        self._chosen, self.reason = cost_model.decide(self.setting, self.break_even, updates)
        if not self._chosen:
            return
        facts = self.setting, self.break_even, updates
        self._regions.plan(*facts)
        self._model_pays = cost_model.model_pays(*facts, self.step.accumulate)
        self._tier, optimizer = "step", self.step.optimizer
        if obstacle := self.obstacle or device_obstacle(self.step.device):
            self.fall_back("eager", obstacle)
        elif self.step.traceable is None:
            lacks = f"{type(optimizer).__name__} has no update rule that can be traced"
            self.fall_back("model", overflow_risk(optimizer) or lacks)

    def fall_back(self, tier: Tier, reason: str) -> None:
        """Go on in a lower tier, with a warning at the end of the update."""
        if self._tier == "step" and self.step.traceable is not None:
            place_counts(self.step.optimizer, torch.device("cpu"))
        if tier == "model" and not self._model_pays:
            tier, reason = "eager", f"{reason}; too few updates are planned for the model alone"
        if tier == "regions" and not self._regions.pays:
            tier, reason = "eager", f"{reason}; too few updates are planned to compile around that"
        self._tier, self.reason, self._fell = tier, reason, True
        self._follow_stages()

    def _follow_stages(self) -> None:
        if (stages := self.stages()) != self._stages or self._fell:
            self._unguarded = None
            self._stages, self.functions = stages, {each: self._compile(each) for each in stages}

    def _prepare(self) -> None:
        """Take in whatever the user's code may have changed since the last update."""
        step = self.step
        self._check_guards_again()
        step.follow_param_groups()
        if self._tier != "step":
            self._eager_for_now = not self._chosen and self.break_even is None
        elif internals.has_step_hooks(step.optimizer):
            self.fall_back("model", "the optimizer has step hooks")
        elif any(map(internals.has_gradient_hooks, step.parameters.values())):
            self.fall_back("model", "a parameter has a gradient hook")
        elif not self._refresh_optimizer() <= self._unused:
            self._eager_for_now = True  # Only an eager update creates optimizer state.
        elif step.device.type != "cpu":
            place_counts(step.optimizer, step.device)
        self._follow_stages()

    def _check_guards_again(self) -> None:
        self._unguarded = None
        for function in self.functions.values():
            function.unguarded = None

    def _refresh_optimizer(self) -> set[str]:
        """Return the names of the trainable parameters that have no optimizer state yet."""
        traceable = self.step.traceable
        if traceable is None:
            return set()
        unready = traceable.refresh(self.step.optimizer, self.step.names)
        traceable.read_groups()
        return unready

    def stages(self) -> tuple[Stage, ...]:
        """Return the stages of the step that the present tier compiles."""
        step = self.step
        if self._tier != "step":
            return (step.compute_loss,) if self._tier == "model" else ()
        # With accumulation the model is compiled once, and not for each micro-batch.
        if self.two_stage or step.accumulate > 1 or step.forward.preprocess:
            return step.forward_backward, step.optimizer_step
        return (step.update,)

    def _run(self, stage: Stage, *arguments: Any) -> Any:
        """Call a stage of the step: compiled, if this tier compiles it."""
        step, function = self.step, self.functions.get(stage)
        if self._tier == "regions" and self._regions.compiles(stage):
            return self._regions.run(stage, *arguments)
        if function is None or self._eager_for_now:
            if not self._chosen and stage == step.forward_backward and not step.forward.preprocess:
                self.shapes.admits(leaves(arguments))
            if self._fast_products is not False and stage == step.forward_backward:
                return self._run_on_onednn(stage, *arguments)
            return stage(*arguments)
        if step.forward.preprocess and stage != step.optimizer_step:
            self._check_guards_again()
            batch, context = step.forward.preprocess(*arguments)
            with context:
                return self._run_compiled(function, stage, batch)
        return self._run_compiled(function, stage, *arguments)

    def _run_on_onednn(self, stage: Stage, batch: Any) -> Any:
        """Ranks may differ in this, so the optimizer, which must round alike on all, stays out."""
        if self._tier != "eager" and not self._regions.idle:
            return stage(batch)
        with FastProducts() as products:
            result = stage(batch)
        self._fast_products = self._fast_products or products.paid
        return result

    def _run_compiled(self, function: CompiledFunction, stage: Stage, *arguments: Any) -> Any:
        step = self.step
        whole = stage == step.update
        assume = None if not self._skips_guards else whole or self._assumed(stage, arguments[0])
        try:
            result = function(*arguments, assume=assume)
        except CannotCompile as error:
            reason, kind = str(error), type(error)
        else:
            if whole:
                self._unguarded, self._pure = function.unguarded, function.pure
            if function.unguarded is None:  # It may have changed what the other stage reads.
                self._check_guards_again()
            return result
        if kind is BrokenCompiler:
            self.fall_back("eager", reason)
            return stage(*arguments)
        if self._unused and stage in (step.update, step.optimizer_step):
            # It may be only that a parameter has its first gradient, and no state yet.
            self._eager_for_now = True
            result = stage(*arguments)
            self._eager_for_now = False
            if (unused := self._refresh_optimizer()) != self._unused:
                self._unused = unused
                function.forget_failure()
            else:
                self.fall_back("model", reason)
            return result
        if self._tier == "step" and kind is not KeepsChanging:
            self.fall_back("model", reason)
        else:
            self.fall_back("eager" if kind is Mismatch else "regions", reason)
        return stage(*arguments)

    def _assumed(self, stage: Stage, argument: Any) -> Any:
        """Return what can change between two calls of a stage, even in an undisturbed loop."""
        if stage == self.step.forward_backward:
            return self.step.forward.training.rule
        if stage == self.step.optimizer_step and not argument.logs:
            return [*argument.gradients], argument.summed
        return None

    def _compile(self, stage: Any) -> CompiledFunction:
        step = self.step

        def roots() -> list[Any]:
            return [*step.forward.user_code(), step.optimizer, *step.transforms]

        def key() -> tuple[Any, ...]:
            kinds = tuple(map(type, (step.optimizer, *step.transforms)))
            trainable = tuple([parameter.requires_grad for parameter in step.parameters.values()])
            flags = step.keep_outputs, self.bucket_bytes, trainable
            return stage.__func__, self.shapes.pattern, id(step.forward.task), kinds, flags

        shapes = None if stage == step.optimizer_step else self.shapes
        options: dict[str, Any] = {}
        if stage == step.compute_loss:
            options = {"trace_gradients": False, "bucket_bytes": self.bucket_bytes}
        return CompiledFunction(stage, step.device, roots, self.programs, key, shapes, options)

    def state_dict(self) -> dict[str, Any]:
        tiers = {
            "tier": self._tier,
            "reason": self.reason,
            "chosen": self._chosen,
            "break_even": self.break_even,
            "model_pays": self._model_pays,
            "unused": sorted(self._unused),
            "fast_products": self._fast_products,
            "shapes": self.shapes.state_dict(),
            **self._regions.state_dict(),
        }
        return super().state_dict() | {"tiers": tiers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._planned = None
        self._check_guards_again()
        if not (own := state.get("tiers")):  # It is an eager runner's.
            return
        self.break_even, self._unused = own["break_even"], set(own["unused"])
        if self._fast_products is not False:
            self._fast_products = own.get("fast_products", False)
        resharded = state.get("resharded")  # This rank's batches are then of another size.
        if not resharded:
            self.shapes.load_state_dict(own["shapes"])
        if self.setting is not False and own["reason"] != "compile=False":
            self._tier, self.reason, self._chosen = own["tier"], own["reason"], own["chosen"]
            self._model_pays = own.get("model_pays", True)
            self._regions.load_state_dict(own | {"regions": None} if resharded else own)
