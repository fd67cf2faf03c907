"""Run the step on a model that FSDP has sharded: its calls, its gradients and its compilation."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.compile.compiler import Compiler
from treadle.compile.dynamic_shapes import VARIES
from treadle.compile.errors import CannotCompile
from treadle.compile.function import CompiledFunction
from treadle.compile.program import Programs
from treadle.compile.tiers import Stage
from treadle.data import Source
from treadle.distributed.control_sync import SyncedControl
from treadle.distributed.dtensor import is_sharded, sharded_norm
from treadle.distributed.gradient_sync import AllReduceSync
from treadle.distributed.mesh import MESHES
from treadle.distributed.options import FSDP
from treadle.distributed.process_group import DistributedGroup
from treadle.distributed.runners import DDPRunner
from treadle.engine.gradients import StepView, Sums, global_norm
from treadle.engine.rollback import Saved
from treadle.engine.runner import CompileSetting, Compute, StepRunner
from treadle.engine.step import Step, StepResult
from treadle.errors import ModelError, SettingError
from treadle.internals.sharding import shard_and_wrapper
from treadle.model.overrides import replaced
from treadle.nested import leaves, map_leaves
from treadle.process_group import Group

T = TypeVar("T")
READS_A_SHARD = (
    "The model or the loss reads the weights of a block from outside it, where FSDP has only a "
    "shard of them. Leave that block out of td.FSDP(blocks=...), or for a penalty use the "
    "optimizer's weight_decay."
)


class ShardedModel(nn.Module):
    """FSDP's root module. It runs any function, so that a task may call any method of the model.

    Attributes:
        blocks: The modules that are all-gathered one at a time.
        norms: Layers that are too, in a precision of their own. All other weights are the root's.
    """

    def __init__(
        self, model: nn.Module, blocks: list[nn.Module], norms: list[nn.Module], group: Group
    ) -> None:
        super().__init__()
        self.model, self.blocks, self.norms, self.group = model, blocks, norms, group
        self._callers: list[nn.Module | None] = []  # What is running; `None` is the trainer.
        self._shards: dict[str, tuple[Tensor, object, object]] = {}

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()

    def watch_model(self) -> None:
        """Prepare for user code that calls the sharded model, or assigns to its weights' `data`."""
        inner = {m for block in self.blocks for m in block.modules() if m is not block}
        for module in self.model.modules():
            if module not in inner and any(map(is_sharded, module.parameters())):
                module.register_forward_pre_hook(self._before_module, prepend=True)
                module.register_forward_hook(self._after_module, always_call=True)
        named = self.model.named_parameters()
        self._shards = {name: (p, *shard_and_wrapper(p)) for name, p in named if is_sharded(p)}

    def _before_module(self, module: nn.Module, inputs: Any) -> None:
        if not self._callers:
            self._callers.append(module)
            if self.group.world_size == 1:
                raise SettingError(
                    "A main_process_only callback cannot call a model that FSDP has sharded. Run "
                    "it on all ranks, or use parallel='ddp'."
                )
            with torch.no_grad():
                self(lambda: None)  # This leaves the root's weights all-gathered.

    def _after_module(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if self._callers != [module]:
            return None
        self._callers.clear()
        self.reshard_all()
        return map_leaves(_without_backward, output) if torch.is_grad_enabled() else None

    def _check_shards(self) -> None:
        for name, (parameter, shard, wrapper) in self._shards.items():
            now = shard_and_wrapper(parameter)
            if now[1] is not wrapper:
                self._shards[name] = parameter, *now
                if now[0] is shard:
                    raise SettingError(
                        f"{name}.data was assigned to, which does nothing to a weight that FSDP "
                        "has sharded. Change it in place, as in weight.data.copy_(new)."
                    )

    @torch.no_grad()
    def fix_gradient_types(self) -> None:
        """Make FSDP's first call, at which it notes each module's type for gradients.

        It takes that from the weights that train. Under mixed precision a frozen module could never
        be unfrozen without it, so one weight of each trains for this call.
        """
        seen: set[Tensor] = set()
        thawed = []
        for module in (*self.norms, *self.blocks, self):
            own = [p for p in module.parameters() if is_sharded(p) and p not in seen]
            seen.update(own)
            if not any(parameter.requires_grad for parameter in own):
                thawed += [parameter for parameter in own if parameter.is_floating_point()][:1]
        for parameter in thawed:
            parameter.requires_grad_()
        try:
            self.call(lambda: None)
        finally:
            for parameter in thawed:
                parameter.requires_grad_(False)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that uses the model, with the root's weights all-gathered."""
        results: list[T] = []

        def loss() -> Any:  # FSDP hooks the backward pass onto what the root returns.
            results.append(function(*arguments))
            if is_sharded(found := getattr(results[0], "loss", None)):
                raise SettingError(READS_A_SHARD)
            return found

        self._check_shards()
        try:
            with self.communicating():
                self(loss)
        finally:
            if not (results and torch.is_grad_enabled()):
                self.reshard_all()
        return results.pop()

    def call_checking_writes(self, function: Callable[..., T], *arguments: Any) -> T:
        """Like `call`, but raise if the function changes an all-gathered copy of a weight."""
        names = {module: name for name, module in self.model.named_modules()}
        copies: dict[nn.Module, dict[str, Tensor]] = {}
        changed: list[str] = []

        def before(module: nn.Module, *_: Any) -> None:
            named = module.named_parameters(names[module])
            copies[module] = {
                n: p.detach().clone() for n, p in named if p.ndim and not is_sharded(p)
            }

        def after(module: nn.Module, *_: Any) -> None:
            now = dict(module.named_parameters(names[module]))
            changed.extend(n for n, old in copies.pop(module).items() if _differs(now[n], old))

        def checked() -> T:
            before(self.model)
            result = function(*arguments)
            after(self.model)
            return result

        with ExitStack() as hooks:
            for block in self.blocks + self.norms:  # FSDP's own hooks go around these.
                hooks.enter_context(block.register_forward_pre_hook(before))
                hooks.enter_context(block.register_forward_hook(after, prepend=True))
            result = self.call(checked)
        for name, *_ in filter(None, self.group.all_gather(changed)):
            raise ModelError(
                f"The forward pass changes {name}, as Embedding(max_norm=...) does. Under "
                "FSDP that is a temporary copy, so the change would be lost. Make it in a "
                "td.Transform's after_update, or compute a new tensor from the weight."
            )
        return result

    @contextmanager
    def communicating(self) -> Iterator[None]:
        """Mark the trainer's own use of the model, and name the cause if FSDP fails in it."""
        self._callers.append(None)
        try:
            yield
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" in str(error):
                raise SettingError(READS_A_SHARD) from error
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__") != dist.all_reduce.__module__:
                raise
            MESHES.clear()  # Their connections are closed.
            raise cast(DistributedGroup, self.group).disconnected(error) from None
        finally:
            self._callers.pop()

    def reshard_all(self) -> None:
        """Free what is all-gathered, so that the model shows its sharded parameters again."""
        for module in (self, *self.blocks, *self.norms):
            cast(Any, module).reshard()


class FSDPSync(AllReduceSync):
    """FSDP reduce-scatters the gradients itself, in the backward pass."""

    whole_model = False

    def __init__(
        self,
        root: ShardedModel,
        options: FSDP,
        group: Group,
        device: torch.device,
        source: Source,
        control: SyncedControl,
        pool_outputs: bool,
    ) -> None:
        super().__init__(
            root.model, group, device, source, control, pool_outputs, options.sync_batch_norm
        )
        self.root, self._reshard = root, options.reshard
        self._calls = 0

    @staticmethod
    def norm(tensors: Iterable[Tensor]) -> Tensor:
        listed = list(tensors)
        sharded = [tensor for tensor in listed if is_sharded(tensor)]
        replicated = [tensor for tensor in listed if not is_sharded(tensor)]
        if not replicated:
            return sharded_norm(sharded)
        return global_norm([sharded_norm(sharded), *replicated] if sharded else replicated)

    @contextmanager
    def micro_batch(self, batch: Any, last: bool) -> Iterator[None]:
        # To put off the reduce-scatter, a rank must keep the gradients of the whole model.
        cast(Any, self.root).set_requires_gradient_sync(last or self._reshard)
        with self.root.communicating(), super().micro_batch(batch, last):
            yield

    def call_model(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if torch.is_grad_enabled():
            self._calls += 1
            if self._calls.bit_count() == 1:
                return self.root.call_checking_writes(function, *arguments)
        return self.root.call(function, *arguments)

    def reduce(self, step: StepView, sums: Sums, saved: Saved, doubt: bool) -> Sums | None:
        # FSDP flattens the gradients that there are, so it would add those of different weights.
        used = bytes(is_sharded(sums.gradients.get(name)) for name in step.parameters)
        ranks = self.group.all_gather(used)
        if len(set(ranks)) > 1:
            name = next(n for n, *u in zip(step.parameters, *ranks, strict=True) if len(set(u)) > 1)
            raise ModelError(
                f"Only some ranks have a gradient for {name}, and FSDP needs all to use the same "
                "weights. Use it on every rank (times zero will do), or pass parallel='ddp'."
            )
        return super().reduce(step, sums, saved, doubt)


class FSDPCompiler(Compiler):
    """The runners of a sharded model, whose evaluation is eager."""

    def for_step(self, step: Step) -> StepRunner:
        return FSDPRunner(step, self.setting, self.programs)

    def for_evaluation(self, compute: Compute, *_: Any, **__: Any) -> Compute:
        return compute


class FSDPRunner(DDPRunner):
    """Compiles each of FSDP's blocks. The collectives between them and the optimizer are eager."""

    def __init__(self, step: Step, setting: CompileSetting, programs: Programs) -> None:
        step.traceable = None
        super().__init__(step, setting, programs)
        self._root = cast(FSDPSync, step.sync).root
        if not self._root.blocks:
            self.obstacle = "FSDP compiles block by block, and the model has none"

    def update(self, window: list[Any], disturbed: bool, new_epoch: bool = False) -> StepResult:
        optimizer = self.step.optimizer
        for group in optimizer.param_groups:
            # One kernel cannot take both sharded and plain tensors, and only Adam's takes shards.
            mixed = len(set(map(is_sharded, group["params"]))) > 1
            if group.get("fused") and (mixed or not isinstance(optimizer, torch.optim.Adam)):
                group["fused"] = False
            if mixed and "foreach" in group:
                group["foreach"] = False
        try:
            return super().update(window, disturbed, new_epoch)
        finally:
            self._root.reshard_all()

    def stages(self) -> tuple[Stage, ...]:
        return ()

    def plan(self, updates: int) -> None:
        super().plan(updates)
        if self.tier == "model":
            self.reason = "FSDP all-gathers weights between its blocks, so each is compiled alone"

    def _raise_eagerly(self, window: list[Any]) -> None:
        """The other ranks would take no part."""

    def _run(self, stage: Callable[..., Any], *arguments: Any) -> Any:
        if stage != self.step.forward_backward or not self.shapes.admits(leaves(arguments)):
            return stage(*arguments)
        # Inside a block Dynamo would choose which sizes vary, by what this rank has seen.
        if self.tier == "eager" or any(VARIES in shape for shape in self.shapes.pattern):
            return stage(*arguments)
        blocks = self._root.blocks
        with replaced({block: partial(self._run_block, block, block.forward) for block in blocks}):
            return stage(*arguments)

    def _run_block(self, block: Any, forward: Any, /, *inputs: Any, **named: Any) -> Any:
        if self.tier != "eager":
            if block not in self.functions:
                self.functions[block] = CompiledFunction(
                    _call,
                    self.step.device,
                    lambda: [block],
                    self.programs,
                    lambda: ("block", id(block), self.shapes.pattern),
                    options={"trace_gradients": False},
                )
            try:
                return self.functions[block](forward, inputs, named)
            except CannotCompile as failure:
                self.fall_back("eager", f"cannot compile: {failure}")
        return forward(*inputs, **named)


def _call(forward: Callable[..., Any], inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return forward(*inputs, **named)


def _without_backward(tensor: Tensor) -> Tensor:
    """Return a copy whose backward pass raises before it reaches FSDP's hooks."""
    if tensor.requires_grad:
        (tensor := tensor.clone()).register_hook(_refuse_backward)
    return tensor


def _refuse_backward(gradient: Tensor) -> None:
    raise SettingError(
        "Under FSDP, only the trainer can run a backward pass through the model. Compute this loss "
        "in a task, or load the weights into a plain model."
    )


def _differs(now: Tensor, old: Tensor) -> bool:
    """Compare by bits, for NaN's sake. A block that was left all-gathered is sharded again."""
    if is_sharded(now):
        return False
    return not torch.equal(*(t.detach().flatten().view(torch.uint8) for t in (now, old)))
