"""treadle trains PyTorch models: fast, exact and easy to see into."""

from treadle.callbacks.best import EarlyStopping, KeepBest
from treadle.callbacks.limits import StopAtTarget, TimeLimit
from treadle.callbacks.non_finite import SkipNonFinite
from treadle.callbacks.progress import Progress
from treadle.callbacks.pruning import OptunaPruning
from treadle.callbacks.snapshots import Snapshots
from treadle.checkpoint.export import export
from treadle.checkpoint.storage.run import Run
from treadle.checkpoint.weights import load_weights
from treadle.data import Batches, Windows, split
from treadle.data.sharded import Sharded
from treadle.diagnose.activations import Activations
from treadle.diagnose.hooks import forward_hooks
from treadle.diagnose.lr_finder import RateSweep
from treadle.diagnose.record import ActivationRecord
from treadle.distributed.launch import launch
from treadle.distributed.options import DDP, FSDP
from treadle.engine.validation_sets import ValidationSet
from treadle.ensemble import CrossValidation, Ensemble, Sweep, cross_validate, sweep
from treadle.errors import (
    DataError,
    ModelError,
    NonFiniteError,
    ParallelError,
    RunError,
    SettingError,
    TreadleError,
    TreadleWarning,
)
from treadle.history import History
from treadle.loggers.csv_file import CSVLogger
from treadle.loggers.images import to_image
from treadle.loggers.layers import LayerHistograms
from treadle.loggers.logger import Logger
from treadle.loggers.mlflow_tracking import MLflowLogger
from treadle.loggers.tensorboard_files import TensorBoardLogger
from treadle.loggers.weights_and_biases import WandbLogger
from treadle.metrics import ModelMetric, from_sklearn
from treadle.metrics.histograms import Histogram, PooledHistogram
from treadle.multi_optimizer.phases import Phase, Phases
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
from treadle.report.findings import Finding, findings
from treadle.report.page import report
from treadle.tasks.causal_lm import CausalLM
from treadle.tasks.likelihood import Likelihood
from treadle.tasks.masked import MaskedReconstruction
from treadle.tasks.supervised import Supervised
from treadle.trainer import Trainer
from treadle.transfer.weights import TransferReport, transfer_weights
from treadle.transforms.augmentation import Augment, Mixup
from treadle.transforms.averaging import EMA, SMA
from treadle.transforms.batch_norm import recompute_batch_norm
from treadle.transforms.clipping import ClipNorm, ClipValue
from treadle.transforms.lookahead import Lookahead
from treadle.transforms.scaling import Standardize
from treadle.transforms.series import Patches, RevIN
from treadle.version import __version__ as __version__

__all__ = [
    "DDP",
    "EMA",
    "FSDP",
    "SMA",
    "ActivationRecord",
    "Activations",
    "Augment",
    "Batches",
    "CSVLogger",
    "Callback",
    "CausalLM",
    "ClipNorm",
    "ClipValue",
    "Cosine",
    "CrossValidation",
    "DataError",
    "EarlyStopping",
    "Ensemble",
    "Exponential",
    "Finding",
    "FunctionSchedule",
    "Histogram",
    "History",
    "KeepBest",
    "LayerHistograms",
    "Likelihood",
    "Linear",
    "Logger",
    "Lookahead",
    "MLflowLogger",
    "MaskedReconstruction",
    "Mixup",
    "ModelError",
    "ModelMetric",
    "NonFiniteError",
    "OneCycle",
    "Optimizer",
    "OptunaPruning",
    "Output",
    "ParallelError",
    "Patches",
    "Phase",
    "Phases",
    "Plan",
    "PooledHistogram",
    "Progress",
    "RateSweep",
    "ReduceOnPlateau",
    "RevIN",
    "Run",
    "RunError",
    "Scalar",
    "Schedule",
    "SettingError",
    "Sharded",
    "SkipNonFinite",
    "Snapshots",
    "Standardize",
    "State",
    "StepDecay",
    "StopAtTarget",
    "Supervised",
    "Sweep",
    "Task",
    "TensorBoardLogger",
    "TimeLimit",
    "TorchSchedule",
    "Trainer",
    "TrainerView",
    "TransferReport",
    "Transform",
    "TreadleError",
    "TreadleWarning",
    "ValidationSet",
    "WandbLogger",
    "WarmupStableDecay",
    "Windows",
    "cross_validate",
    "export",
    "findings",
    "forward_hooks",
    "from_sklearn",
    "launch",
    "load_weights",
    "recompute_batch_norm",
    "report",
    "split",
    "sweep",
    "to_image",
    "transfer_weights",
]
