"""The FSDP strategy: data parallelism in which torch's FSDP2 shards the model."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from treadle.data import Source
from treadle.distributed import meta_init
from treadle.distributed.control_sync import SyncedControl
from treadle.distributed.ddp import DDPStrategy
from treadle.distributed.dtensor import is_sharded, sharded_like, whole
from treadle.distributed.fsdp_step import FSDPCompiler, FSDPSync, ShardedModel
from treadle.distributed.mesh import device_mesh
from treadle.distributed.options import FSDP, choose, is_called
from treadle.engine.control import Control
from treadle.engine.gradients import GradientSync
from treadle.engine.runner import Runners
from treadle.errors import SettingError
from treadle.internals import has_gradient_hooks, is_norm_layer
from treadle.internals.sharding import is_view, release_freed_memory
from treadle.model.weights import floating_type
from treadle.nested import leaves, map_leaves
from treadle.optim.groups import held_by, members_of
from treadle.process_group import Group

T = TypeVar("T")
# These need whole tensors: for their rule, or for the operations that torch writes it in.
UNSHARDABLE = ("LBFGS", "Adafactor", "Muon", "Rprop", "SparseAdam")
LARGE_BYTES = 2**27


class FSDPStrategy(DDPStrategy):
    """Each rank holds some rows of every weight, of its gradient and of its optimizer state.

    Scalar parameters, and those of the loss, are replicated and all-reduced as under DDP.

    Attributes:
        template: An empty tensor that is sharded as the weights are.
    """

    name, whole_model = "FSDP", False
    options: FSDP

    def __init__(self, model: nn.Module, options: FSDP, group: Group, device: torch.device) -> None:
        from torch.distributed.tensor import DTensor, Replicate, Shard

        from treadle.distributed import shard_views

        super().__init__(model, options, group, device)
        shard_views.install()
        if hooked := [name for name, p in model.named_parameters() if has_gradient_hooks(p)]:
            raise SettingError(
                f"FSDP replaces the model's parameters, so the gradient hook on {hooked[0]} would "
                "be lost. Use a td.Transform's on_gradients, or parallel='ddp'."
            )
        size = sum(p.nbytes for p in model.parameters() if not nn.parameter.is_lazy(p))
        if device.type == "cpu" and size > LARGE_BYTES:
            # glibc would keep FSDP's freed buffers, until a rank took more than without sharding.
            release_freed_memory(2**18)
        shard_size = options.shard_size or group.world_size
        self._mesh = mesh = device_mesh(device, shard_size, options.timeout)
        placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0)]
        self.template = DTensor.from_local(torch.empty(0, device=device), mesh, placements)
        self._sharded: ShardedModel | None = None

    def shard(self, values: list[meta_init.Value]) -> None:
        """Replace the model's parameters with shards, and its meta tensors with their `values`."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        model, options = self.model, self.options
        uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
        chosen = options.blocks
        candidates = _members(model) if chosen is None else choose(model, chosen, "blocks")
        blocks = [block for block in candidates if _owns_its_weights(block, uses)]
        scalars = {parameter for parameter in uses if not parameter.ndim}
        for scalar in (each for each in scalars if not each.is_meta):
            scalar.data = scalar.data.to(self.device)
        apply = partial(fully_shard, mesh=self._mesh, ignored_params=scalars)

        dtype, norms = floating_type(model), []
        if options.param_dtype not in (None, dtype):
            model.register_forward_pre_hook(partial(_cast, options.param_dtype), with_kwargs=True)
            model.register_forward_hook(lambda module, _, output: _cast(dtype, module, output)[0])
            # BatchNorm needs its weights in the type of its running statistics.
            norms = [m for m in model.modules() if is_norm_layer(m) and list(m.buffers())]
            norms = [norm for norm in norms if _owns_its_weights(norm, uses)]
            blocks = [block for block in blocks if block not in norms]
        for norm in norms:
            apply(norm, reshard_after_forward=False)
        reduce_dtype = options.reduce_dtype or (torch.float32 if options.param_dtype else None)
        policy = MixedPrecisionPolicy(options.param_dtype, reduce_dtype)
        for block in blocks:
            block.register_forward_hook(_without_views)
            apply(block, reshard_after_forward=options.reshard, mp_policy=policy)
        self._sharded = ShardedModel(model, blocks, norms, self.group)
        apply(self._sharded, reshard_after_forward=False, mp_policy=policy)
        meta_init.assign(values)
        self._sharded.watch_model()
        if options.param_dtype:
            self._sharded.fix_gradient_types()

    def call_model(self, function: Callable[..., T], *arguments: Any) -> T:
        self._require_all_ranks()
        return cast(ShardedModel, self._sharded).call(function, *arguments)

    def check(self, task: Any, optimizer: Any) -> None:
        if hasattr(task, "subtasks"):
            self.require_whole_model("A task with phases")
        if getattr(task, "prepare", None) is not None:
            self.require_whole_model("A task's prepare")
        for each in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
            for member in members_of(each) if isinstance(each, torch.optim.Optimizer) else ():
                if type(member).__name__ in UNSHARDABLE:
                    self.require_whole_model(type(member).__name__)
        if self._sharded is None:
            return
        held = set(held_by(optimizer))
        for name, parameter in self.model.named_parameters():
            if parameter in held and parameter.ndim and not is_sharded(parameter):
                raise SettingError(
                    f"The model gained {name} after FSDP had sharded it. Complete the model "
                    "before making the trainer."
                )

    def require_whole_model(self, feature: str) -> None:
        raise SettingError(
            f"{feature} needs the whole model on each rank, and FSDP has sharded it. Use "
            "parallel='ddp', or load the run into a single process."
        )

    def _require_all_ranks(self) -> None:
        if self.group.world_size == 1:
            self.require_whole_model(
                "Running or saving the model from a main_process_only callback"
            )

    def runners(self, runners: Runners) -> Runners:
        return FSDPCompiler(runners.setting)

    def gradient_sync(self, source: Source, control: Control, pool_outputs: bool) -> GradientSync:
        return FSDPSync(
            cast(ShardedModel, self._sharded),
            self.options,
            self.data_group,
            self.device,
            source,
            cast(SyncedControl, control),
            pool_outputs,
        )

    def state_to_save(self, state: Any) -> Any:
        self._require_all_ranks()
        rows = self.template.placements
        # Shards are saved as rows. What else a callback has computed, such as a norm, goes whole.
        return map_leaves(
            lambda t: t if getattr(t, "placements", rows) == rows else whole(t), state
        )

    def local_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        own = self.model.state_dict()
        return {name: sharded_like(value, own.get(name)) for name, value in weights.items()}

    def describe(self) -> str:
        if self._mesh.ndim == 1:
            return super().describe()
        return f"{self._mesh.size()} (HSDP, {self._mesh.size(0)} x {self._mesh.size(1)})"


def _cast(dtype: Any, module: nn.Module, *values: Any) -> Any:
    return map_leaves(lambda t: t.to(dtype) if t.is_floating_point() else t, values)


def _without_views(block: nn.Module, inputs: Any, output: Any) -> Any:
    """Copy views: an in-place change to one would drop the hook that FSDP's backward pass needs."""
    views = {t: t.clone() for t in leaves(output) if t.requires_grad and is_view(t)}
    return map_leaves(lambda tensor: views.get(tensor, tensor), output) if views else None


def _members(module: nn.Module, listed: bool = False) -> Iterator[nn.Module]:
    """Yield the members of each outermost `ModuleList` or `Sequential`."""
    listed = listed or isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if listed and is_called(child):
            yield child
        else:
            yield from _members(child, listed)


def _owns_its_weights(block: nn.Module, uses: Counter[nn.Parameter]) -> bool:
    """Return whether it has weights, none of them tied to one outside. Those go to the root."""
    own = Counter(p for _, p in block.named_parameters(remove_duplicate=False))
    return bool(own) and all(uses[parameter] == count for parameter, count in own.items())
