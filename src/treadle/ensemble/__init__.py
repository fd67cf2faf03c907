"""Many models at once. Each member is a trainer; only their updates are made together."""

from treadle.ensemble.core import Ensemble
from treadle.ensemble.search import CrossValidation, Sweep, cross_validate, sweep

__all__ = ["CrossValidation", "Ensemble", "Sweep", "cross_validate", "sweep"]
