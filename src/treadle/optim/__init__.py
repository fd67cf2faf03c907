"""Optimizers, parameter groups and schedules. Nothing here depends on the training loop.

To add a learning rate schedule, see `schedule.py`. Optimizers are built in `optimizers.py`, and
`functional.py` has the update rules that can be compiled.
"""

from treadle.optim.improvement import Improvement
from treadle.optim.learning_rates import base_lr, set_base_lr
from treadle.optim.optimizers import Optimizer, OptimizerSpec, build_optimizer, needs_closure
from treadle.optim.plateau import ReduceOnPlateau
from treadle.optim.scalar import Scalar
from treadle.optim.schedule import Schedule
from treadle.optim.schedulers import Schedulers, ScheduleSpec
from treadle.optim.shapes import (
    Cosine,
    Exponential,
    FunctionSchedule,
    Linear,
    OneCycle,
    StepDecay,
    WarmupStableDecay,
)
from treadle.optim.torch_schedule import TorchSchedule

__all__ = [
    "Cosine",
    "Exponential",
    "FunctionSchedule",
    "Improvement",
    "Linear",
    "OneCycle",
    "Optimizer",
    "OptimizerSpec",
    "ReduceOnPlateau",
    "Scalar",
    "Schedule",
    "ScheduleSpec",
    "Schedulers",
    "StepDecay",
    "TorchSchedule",
    "WarmupStableDecay",
    "base_lr",
    "build_optimizer",
    "needs_closure",
    "set_base_lr",
]
