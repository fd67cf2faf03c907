"""The cost model behind `compile="auto"`: after how many calls compiling has paid for itself.

The constants are fixed, and no clock or cache is consulted: the tiers round differently, and one
seed must give one result. They come from the benchmark's workloads, on two CPU cores and on an
H100, and lean towards eager.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle import internals
from treadle.compile.internals.compile_time import SMALL_ELEMENTS, may_patch
from treadle.engine.runner import CompileSetting
from treadle.engine.step import Step
from treadle.internals.interception import nodes_of


class Work(NamedTuple):
    """What one call does. A call with a backward pass and an optimizer step is `training`."""

    training: bool
    operations: int
    elements: int  # Of the results that the operations write.
    parameters: int = 0
    weights: int = 0  # The elements of the parameters.
    largest: int = 0  # The most elements in any of those tensors.
    repeated: float = 0.0  # The share of the model that repeats an earlier block.
    multiplications: int = 0  # In the matmuls of a forward pass.


class Costs(NamedTuple):
    """Seconds that a compile takes with a cold cache, and seconds that it saves in each call."""

    compile_base: float
    compile_per_operation: float
    compile_per_parameter: float  # Each brings its own share of the optimizer.
    saved_per_operation: float
    saved_per_element: float
    saved_per_weight: float


# By whether the device is a CPU, and whether the call is training.
COSTS = {
    (True, True): Costs(7.0, 0.06, 0.3, 8e-6, 8e-10, 5e-11),
    (False, True): Costs(22.0, 0.2, 0.0, 4e-5, 4e-12, 4e-12),
    (True, False): Costs(12.0, 0.1, 0.0, 3e-6, 2e-10, 0.0),
    (False, False): Costs(12.0, 0.1, 0.0, 1e-5, 2e-12, 0.0),
}
# With subroutines: the shares of the usual cost of a parameter, and of a block that is repeated.
# A repeat takes less, but only the trace will show whether two blocks are really the same.
FLAT_PARAMETER, REPEAT = 1 / 2, 1 / 3
# Beside an eager optimizer, the guards and autograd's call of the graph cost in so many batches as
# much as the compile did. Both grow with the parameters.
MODEL_OVERHEAD_BATCHES = 30_000
# With graph breaks, each region is a compile of its own, and the code between them saves nothing.
REGIONS_PAY_LATER = 4
# Seconds that the optimizer saves for each parameter, if it is compiled by itself.
SAVED_PER_PARAMETER = 3e-6
# Views write nothing, and a convolution runs the same kernel either way.
_SPARES_NO_MEMORY = (
    "Alias", "AsStrided", "Convolution", "Expand", "Permute", "ReshapeAlias", "Select", "Slice",
    "Split", "Squeeze", "TBackward", "Transpose", "Unbind", "UnsafeView", "Unsqueeze", "View",
)  # fmt: skip


def work_behind(loss: Tensor, model: nn.Module | None = None) -> Work:
    """Count the work of a training step, from the autograd graph of its loss."""
    nodes = nodes_of(loss)
    parameters = elements = weights = largest = 0
    for node in nodes:
        sizes = internals.output_sizes(node)
        largest = max([largest, *sizes])
        if hasattr(node, "variable"):
            parameters += 1
            weights += sum(sizes)
        elif not node.name().startswith(_SPARES_NO_MEMORY):
            elements += sum(sizes)
    repeated = 0.0 if model is None else _repeated(model) / max(len([*model.parameters()]), 1)
    return Work(True, len(nodes), elements, parameters, weights, largest, min(repeated, 1.0))


def _repeated(module: nn.Module) -> int:
    """Count the parameters of the blocks that look like an earlier sibling."""
    seen, count = set(), 0
    for child in module.children():
        shapes = [each.shape for each in child.parameters() if not nn.parameter.is_lazy(each)]
        is_block = len(shapes) >= 4 and max(map(len, shapes)) <= 2  # Convolutions are not shared.
        count += len(shapes) if is_block and (type(child), *shapes) in seen else _repeated(child)
        seen.add((type(child), *shapes))
    return count


def run_counting(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Work]:
    """Return the result and the work of a forward pass, which leaves no autograd graph."""
    with torch.compiler.set_stance("force_eager"), internals.Work() as counted:
        result = function(*arguments)
    counts = counted.operations, counted.elements
    return result, Work(False, *counts, multiplications=counted.multiplications)


def break_even(work: Work, device: torch.device, batches_per_call: int = 1) -> int:
    """Return the number of calls from which compiling pays."""
    costs, operations = COSTS[device.type == "cpu", work.training], max(work.operations, 1)
    tracing = operations * costs.compile_per_operation
    updating = work.parameters * costs.compile_per_parameter
    compiling = tracing + updating
    if device.type == "cpu" and work.largest > SMALL_ELEMENTS and may_patch():
        compiling = (tracing + FLAT_PARAMETER * updating) * (1 - (1 - REPEAT) * work.repeated)
    compiling += costs.compile_base
    saved = operations * costs.saved_per_operation + work.elements * costs.saved_per_element
    saved += work.weights * costs.saved_per_weight
    return math.ceil(compiling / (batches_per_call * saved))


def model_pays(setting: CompileSetting, break_even: int, planned: int, accumulate: int) -> bool:
    """Return whether to compile the model alone, should the optimizer have to run eagerly."""
    compiles_saved = planned / break_even - planned * accumulate / MODEL_OVERHEAD_BATCHES
    return setting != "auto" or compiles_saved >= 1


def regions_pay(setting: CompileSetting, break_even: int, planned: int) -> bool:
    """Return whether to compile between the graph breaks, should the step turn out to have any."""
    return setting != "auto" or planned >= REGIONS_PAY_LATER * break_even


def optimizer_pays(setting: CompileSetting, step: Step, planned: int) -> bool:
    """Return whether to compile the optimizer by itself, beside the regions between graph breaks.

    That is no quicker than fused Adam, even with clipping, unless a weight average joins it.
    """
    adam = type(step.optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    fused = adam and all(group["fused"] for group in step.optimizer.param_groups)
    if step.device.type != "cpu" or (fused and not step.update_transforms):
        return False
    costs = COSTS[True, True]
    held = [p for p in step.parameters.values() if p.requires_grad and not nn.parameter.is_lazy(p)]
    saved = sum(SAVED_PER_PARAMETER + each.numel() * costs.saved_per_weight for each in held)
    compiling = costs.compile_base + len(held) * costs.compile_per_parameter
    return setting != "auto" or planned * saved >= compiling


def decide(setting: CompileSetting, break_even: int, planned: int) -> tuple[bool, str]:
    """Return whether to compile for so many planned updates, and the reason."""
    if setting != "auto":
        return bool(setting), f"compile={setting}"
    reason = f"compile='auto', and compiling pays from about {break_even:,} updates on"
    if planned < break_even:
        return False, f"{reason}, but {planned:,} are planned"
    return True, reason
