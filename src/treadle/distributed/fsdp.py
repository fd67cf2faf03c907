"""Data parallelism in which the model is sharded by FSDP2."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from treadle.compile.backends.inductor import CannotCompile
from treadle.compile.compiler import Compiler
from treadle.compile.dynamic_shapes import VARIES
from treadle.compile.program import Program, Programs
from treadle.data import Source
from treadle.distributed.control_sync import SyncedControl
from treadle.distributed.ddp import DDPStrategy
from treadle.distributed.dtensor import first_shard, is_sharded, sharded_like, sharded_norm, whole
from treadle.distributed.gradient_sync import AllReduceSync
from treadle.distributed.options import FSDP, choose, is_called
from treadle.distributed.runners import DDPRunner
from treadle.engine.control import Control
from treadle.engine.gradients import GradientSync, global_norm
from treadle.engine.runner import CompileSetting, Compute, Runners, StepRunner
from treadle.engine.step import Step, StepResult
from treadle.errors import SettingError
from treadle.internals import has_gradient_hooks
from treadle.model.overrides import replaced
from treadle.nested import leaves, map_leaves
from treadle.protocols import Task

T = TypeVar("T")
# These need whole tensors: for their rule, or for the operations that torch writes it in.
UNSHARDABLE = ("LBFGS", "Adafactor", "Muon", "Rprop", "SparseAdam")


class FSDPStrategy(DDPStrategy):
    """A model sharded by FSDP2.

    Its root is a module around whatever function uses the model, so that a task may call any of
    the model's methods.

    Attributes:
        blocks: The modules that are made whole one at a time. All other weights are the root's.
    """

    name, whole_model = "FSDP", False
    options: FSDP

    def shard(self) -> None:
        """Replace the model's parameters with shards."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model, options = self.model, self.options
        if scalars := [name for name, p in model.named_parameters() if not p.ndim]:
            raise SettingError(
                f"FSDP cannot shard the scalar {scalars[0]}. Give it the shape (1,)."
            )
        if hooked := [name for name, p in model.named_parameters() if has_gradient_hooks(p)]:
            raise SettingError(
                f"FSDP replaces the model's parameters, so the gradient hook on {hooked[0]} would "
                "be lost. Use a td.Transform's on_gradients, or parallel='ddp'."
            )
        uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
        chosen = options.blocks
        candidates = _members(model) if chosen is None else choose(model, chosen, "blocks")
        self.blocks = [block for block in candidates if _owns_its_weights(block, uses)]
        mesh = init_device_mesh(self.device.type, (self.group.world_size,))
        self._root: Any = _Root(model)
        for block in self.blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=options.reshard)
        fully_shard(self._root, mesh=mesh, reshard_after_forward=False)

    def call_model(self, function: Callable[..., T], *arguments: Any) -> T:
        self._require_all_ranks()
        results: list[T] = []

        def loss() -> Any:  # FSDP hooks the backward pass onto what the root returns.
            results.append(function(*arguments))
            if is_sharded(found := getattr(results[0], "loss", None)):
                raise SettingError(
                    "The loss reads the weights of a block from outside it, where FSDP has only a "
                    "slice of them. Leave that block out of td.FSDP(blocks=...), or for a penalty "
                    "use the optimizer's weight_decay."
                )
            return found

        try:
            self._root(loss)
        finally:
            if not (results and torch.is_grad_enabled()):
                self.reshard()
        return results.pop()

    def reshard(self) -> None:
        """Free whatever is whole, so that the model shows its sharded parameters again."""
        for module in (self._root, *self.blocks):
            module.reshard()  # type: ignore[operator]

    def reduce_gradients(self, now: bool) -> None:
        """Say whether the next backward pass ends an update, or only adds to it."""
        self._root.set_requires_gradient_sync(now)

    def check(self, task: Any, optimizer: Any) -> None:
        if hasattr(task, "subtasks"):
            self.require_whole_model("A task with phases")
        if getattr(task, "prepare", None) is not None:
            self.require_whole_model("A task's prepare")
        if not isinstance(optimizer, torch.optim.Optimizer):
            return
        if type(optimizer).__name__ in UNSHARDABLE:
            self.require_whole_model(type(optimizer).__name__)
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if not all(map(is_sharded, held)):
            raise SettingError(
                "FSDP replaces the model's parameters, and the optimizer holds others: it was "
                "built beforehand, or trains something that the model lacked when it was sharded. "
                "Pass a name, a class or a factory `params -> optimizer`, and a complete model."
            )

    def require_whole_model(self, feature: str) -> None:
        raise SettingError(
            f"{feature} needs the whole model in each process, and FSDP has sharded it. Use "
            "parallel='ddp', or load the run into a single process."
        )

    def _require_all_ranks(self) -> None:
        if self.group.world_size == 1:
            self.require_whole_model(
                "Running or saving the model from a main_process_only callback"
            )

    def task_parameters(self, task: Task) -> dict[str, nn.Parameter]:
        return {}  # FSDP reduces only its own.

    def runners(self, runners: Runners) -> Runners:
        return FSDPCompiler(runners.setting)

    def gradient_sync(self, source: Source, control: Control, pool_outputs: bool) -> GradientSync:
        return FSDPSync(self, source, cast(SyncedControl, control), pool_outputs)

    def state_to_save(self, state: Any) -> Any:
        self._require_all_ranks()
        # A checkpoint's shards are rows. What else a callback computed, such as a norm, goes whole.
        placements = cast(Any, first_shard(self.model)).placements
        return map_leaves(
            lambda t: t if getattr(t, "placements", 0) == placements else whole(t), state
        )

    def local_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        own = self.model.state_dict()
        return {name: sharded_like(value, own.get(name)) for name, value in weights.items()}


class FSDPSync(AllReduceSync):
    """FSDP reduce-scatters the gradients itself, in the backward pass."""

    whole_model = False

    def __init__(
        self, strategy: FSDPStrategy, source: Source, control: SyncedControl, pool_outputs: bool
    ) -> None:
        super().__init__(
            strategy.model, strategy.group, strategy.device, source, control, pool_outputs,
            strategy.options.sync_batch_norm,
        )  # fmt: skip
        self.strategy = strategy

    @staticmethod
    def norm(tensors: Iterable[Tensor]) -> Tensor:
        listed = list(tensors)
        return sharded_norm(listed) if is_sharded(listed[0]) else global_norm(listed)

    def micro_batch(self, batch: Any, last: bool) -> AbstractContextManager[Any]:
        self.strategy.reduce_gradients(last)
        return super().micro_batch(batch, last)

    def call_model(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.strategy.call_model(function, *arguments)


class FSDPCompiler(Compiler):
    """The runners of a sharded model, whose evaluation is eager."""

    def for_step(self, step: Step) -> StepRunner:
        return FSDPRunner(step, self.setting, self.programs)

    def for_evaluation(self, compute: Compute, *_: Any, **__: Any) -> Compute:
        return compute


class FSDPRunner(DDPRunner):
    """Compiles each of FSDP's blocks. The transfers between them, and the optimizer, are eager."""

    def __init__(self, step: Step, setting: CompileSetting, programs: Programs) -> None:
        step.traceable = None
        super().__init__(step, setting, programs)
        self._strategy = cast(FSDPSync, step.sync).strategy
        if not self._strategy.blocks:
            self.obstacle = "FSDP compiles block by block, and the model has none"

    def update(self, window: list[Any], disturbed: bool, new_epoch: bool = False) -> StepResult:
        if not isinstance(self.step.optimizer, torch.optim.Adam):  # No other fuses on slices.
            for group in self.step.optimizer.param_groups:
                group.update({"fused": False} if group.get("fused") else {})
        try:
            return super().update(window, disturbed, new_epoch)
        finally:
            self._strategy.reshard()

    def _raise_eagerly(self, window: list[Any]) -> None:
        """The other ranks would take no part."""

    def plan(self, updates: int) -> None:
        super().plan(updates)
        if self.tier == "model":
            self._reason = "FSDP transfers weights between its blocks, so each is compiled alone"

    def _run(self, stage: Callable[..., Any], *arguments: Any) -> Any:
        if stage != self.step.forward_backward or not self._shapes.admits(leaves(arguments)):
            return stage(*arguments)
        # Inside a block Dynamo would choose which sizes vary, by what this process has seen.
        if self.tier == "eager" or any(VARIES in shape for shape in self._shapes.pattern):
            return stage(*arguments)
        blocks = self._strategy.blocks
        with replaced({block: partial(self._run_block, block, block.forward) for block in blocks}):
            return stage(*arguments)

    def _run_block(self, block: Any, forward: Any, *inputs: Any, **named: Any) -> Any:
        key = ("block", id(block), self._shapes.pattern)
        if key not in self._programs:
            self._programs[key] = Program(self._device, trace_gradients=False)
        program = self._programs[key]
        if isinstance(program, Program) and self.tier != "eager":
            try:
                self._in_use.add(program)
                return program(_call, forward, inputs, named, roots=lambda: [block])
            except CannotCompile as failure:
                self._fall("eager", f"cannot compile: {failure}")
        return forward(*inputs, **named)


def _call(forward: Callable[..., Any], inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return forward(*inputs, **named)


class _Root(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def _members(module: nn.Module, listed: bool = False) -> Iterator[nn.Module]:
    listed = listed or isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if listed and is_called(child):
            yield child
        else:
            yield from _members(child, listed)


def _owns_its_weights(block: nn.Module, uses: Counter[nn.Parameter]) -> bool:
    own = Counter(p for _, p in block.named_parameters(remove_duplicate=False))
    return bool(own) and all(uses[parameter] == count for parameter, count in own.items())
