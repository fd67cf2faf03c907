"""scikit-learn estimators that train a PyTorch module."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ImportError("treadle.sklearn needs scikit-learn: pip install 'treadle[sklearn]'")

from treadle.sklearn.classifier import Classifier
from treadle.sklearn.modules import MLP
from treadle.sklearn.regressor import Regressor

__all__ = ["MLP", "Classifier", "Regressor"]
