"""treadle trains PyTorch models: fast, exact and easy to see into."""

from treadle.callbacks.progress import Progress
from treadle.data import Batches, split
from treadle.errors import (
    DataError,
    ModelError,
    NonFiniteError,
    RunError,
    SettingError,
    TreadleError,
    TreadleWarning,
)
from treadle.history import History
from treadle.metrics import from_sklearn
from treadle.optim import (
    Cosine,
    Exponential,
    FunctionSchedule,
    Linear,
    OneCycle,
    Optimizer,
    ReduceOnPlateau,
    Scalar,
    Schedule,
    StepDecay,
    TorchSchedule,
    WarmupStableDecay,
)
from treadle.protocols import Callback, Output, Plan, State, Task, TrainerView, Transform
from treadle.tasks.supervised import Supervised
from treadle.trainer import Trainer
from treadle.transforms.clipping import ClipNorm, ClipValue

__version__ = "0.1.0"

__all__ = [
    "Batches",
    "Callback",
    "ClipNorm",
    "ClipValue",
    "Cosine",
    "DataError",
    "Exponential",
    "FunctionSchedule",
    "History",
    "Linear",
    "ModelError",
    "NonFiniteError",
    "OneCycle",
    "Optimizer",
    "Output",
    "Plan",
    "Progress",
    "ReduceOnPlateau",
    "RunError",
    "Scalar",
    "Schedule",
    "SettingError",
    "State",
    "StepDecay",
    "Supervised",
    "Task",
    "TorchSchedule",
    "Trainer",
    "TrainerView",
    "Transform",
    "TreadleError",
    "TreadleWarning",
    "WarmupStableDecay",
    "from_sklearn",
    "split",
]
