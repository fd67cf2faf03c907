"""Where a model's weights are: whole in each process, or sharded by FSDP."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from treadle.distributed.dtensor import is_sharded
from treadle.distributed.options import FSDP, Options, choose, is_called
from treadle.distributed.process_group import Group
from treadle.errors import SettingError
from treadle.internals import has_gradient_hooks

T = TypeVar("T")
# These need whole tensors: for their rule, or for the operations that torch writes it in.
UNSHARDABLE = ("LBFGS", "Adafactor", "Muon", "Rprop", "SparseAdam")


class Layout:
    """A model that every process holds whole.

    Attributes:
        recomputed: The modules whose activations are not kept.
    """

    sharded = False

    def __init__(self, model: nn.Module, options: Options, group: Group) -> None:
        self.model, self.options, self.group = model, options, group
        self.recomputed = choose(model, options.recompute, "recompute")

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that uses the model."""
        return function(*arguments)

    def equalise(self, *others: Tensor) -> None:
        """Give every process the main one's weights and buffers, and its `others`."""
        if self.group.world_size == 1:
            return
        own = [*self.model.parameters(), *self.model.buffers(), *others]
        if any(map(nn.parameter.is_lazy, own)):
            raise SettingError(
                "The model has lazy layers, which each process would initialise differently. "
                "Call it on one batch before making the trainer."
            )
        forms = self.group.all_gather([(tensor.shape, tensor.dtype) for tensor in own])
        count = len(list(self.model.parameters()))
        if any(len(form) != len(own) or form[:count] != forms[0][:count] for form in forms):
            raise SettingError("The processes have different models. Build the same one in each.")
        # A buffer of another size is a cache that has grown with that process's batches.
        alike = [t for t, *each in zip(own, *forms, strict=True) if len(set(each)) == 1]
        self.group.broadcast_tensors(tensor for tensor in alike if not is_sharded(tensor))

    def check_company(self) -> None:
        """Refuse to use a sharded model from code that only one process runs."""
        if self.group.world_size == 1:
            self.refuse("Running or saving the model from a main_process_only callback")

    def check(self, task: Any, optimizer: Any) -> None:
        """Refuse a task or an optimizer (built or not) that this layout cannot serve."""

    def refuse(self, feature: str) -> None:
        """Refuse a feature that needs the whole model, if this process has only a part."""
        if self.sharded:
            raise SettingError(
                f"{feature} needs the whole model in each process, and FSDP has sharded it. Use "
                "parallel='ddp', or load the run into a single process."
            )


class ShardedLayout(Layout):
    """A model sharded by FSDP2.

    Its root is a module around whatever function uses the model, so that a task may call any of
    the model's methods.

    Attributes:
        blocks: The modules that are made whole one at a time. All other weights are the root's.
    """

    sharded = True
    options: FSDP

    def shard(self, device: torch.device) -> None:
        """Replace the model's parameters with slices on `device`."""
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
        mesh = init_device_mesh(device.type, (self.group.world_size,))
        self._root: Any = _Root(model)
        for block in self.blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=options.reshard)
        fully_shard(self._root, mesh=mesh, reshard_after_forward=False)

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        self.check_company()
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
        if isinstance(getattr(task, "phases", None), Mapping):
            self.refuse("A task with phases")
        if getattr(task, "prepare", None) is not None:
            self.refuse("A task's prepare")
        if not isinstance(optimizer, torch.optim.Optimizer):
            return
        if type(optimizer).__name__ in UNSHARDABLE:
            self.refuse(type(optimizer).__name__)
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if not all(map(is_sharded, held)):
            raise SettingError(
                "FSDP replaces the model's parameters, and the optimizer holds others: it was "
                "built beforehand, or trains something that the model lacked when it was sharded. "
                "Pass a name, a class or a factory `params -> optimizer`, and a complete model."
            )


def lay_out(
    model: nn.Module, options: Options, group: Group, device: torch.device, *checked: Any
) -> Layout:
    """Put the main process's model on `device` in every process. `checked` is for `check`."""
    if any(map(is_sharded, model.parameters())):
        raise SettingError(
            "The model is sharded already. Go on with the trainer that sharded it (see "
            "trainer.configure), or build the model anew and load its weights."
        )
    if not isinstance(options, FSDP) or group.world_size == 1:
        layout = Layout(model.to(device), options, group)
        layout.equalise()
        return layout
    sharded = ShardedLayout(model, options, group)
    sharded.check(*checked)
    sharded.equalise()
    sharded.shard(device)
    return sharded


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
