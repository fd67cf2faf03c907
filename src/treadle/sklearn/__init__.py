"""scikit-learn estimators that train a PyTorch module."""

from treadle.extras import require

require("sklearn", "treadle.sklearn", ImportError)

from treadle.sklearn.classifier import Classifier
from treadle.sklearn.modules import MLP
from treadle.sklearn.regressor import Regressor

__all__ = ["MLP", "Classifier", "Regressor"]
