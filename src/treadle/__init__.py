"""treadle trains PyTorch models: fast, exact and easy to see into."""

from treadle.callbacks.best import EarlyStopping, KeepBest
from treadle.callbacks.limits import StopAtTarget, TimeLimit
from treadle.callbacks.non_finite import SkipNonFinite
from treadle.callbacks.progress import Progress
from treadle.callbacks.snapshots import Snapshots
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
from treadle.runs.export import export
from treadle.runs.run import Run
from treadle.runs.weights import load_weights
from treadle.tasks.supervised import Supervised
from treadle.trainer import Trainer
from treadle.transforms.averaging import EMA, SMA
from treadle.transforms.batch_norm import recompute_batch_norm
from treadle.transforms.clipping import ClipNorm, ClipValue
from treadle.transforms.lookahead import Lookahead

__version__ = "0.1.0"

__all__ = [
    "EMA",
    "SMA",
    "Batches",
    "Callback",
    "ClipNorm",
    "ClipValue",
    "Cosine",
    "DataError",
    "EarlyStopping",
    "Exponential",
    "FunctionSchedule",
    "History",
    "KeepBest",
    "Linear",
    "Lookahead",
    "ModelError",
    "NonFiniteError",
    "OneCycle",
    "Optimizer",
    "Output",
    "Plan",
    "Progress",
    "ReduceOnPlateau",
    "Run",
    "RunError",
    "Scalar",
    "Schedule",
    "SettingError",
    "SkipNonFinite",
    "Snapshots",
    "State",
    "StepDecay",
    "StopAtTarget",
    "Supervised",
    "Task",
    "TimeLimit",
    "TorchSchedule",
    "Trainer",
    "TrainerView",
    "Transform",
    "TreadleError",
    "TreadleWarning",
    "WarmupStableDecay",
    "export",
    "from_sklearn",
    "load_weights",
    "recompute_batch_norm",
    "split",
]
