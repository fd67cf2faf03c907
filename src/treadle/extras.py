"""Check for optional dependencies."""

from importlib.util import find_spec

from treadle.errors import SettingError

# For each extra of pyproject.toml: the modules that it brings, and their requirements.
EXTRAS = {
    "sklearn": {"sklearn": "scikit-learn>=1.6.1"},
    "onnx": {"onnx": "onnx", "onnxscript": "onnxscript"},
    "tensorboard": {"tensorboard": "tensorboard>=2.16"},
    "wandb": {"wandb": "wandb>=0.20"},
    "mlflow": {"mlflow": "mlflow-skinny>=3"},
    "optuna": {"optuna": "optuna>=4"},
}


def require(extra: str, feature: str, error: type[Exception] = SettingError) -> None:
    """Raise if the extra that `feature` needs is missing, with the command that installs it."""
    if not all(map(find_spec, EXTRAS[extra])):
        # Given "treadle[extra]", an installer may look for treadle itself in an index, although
        # this copy came from a wheel or from git.
        wanted = " ".join(f'"{requirement}"' for requirement in EXTRAS[extra].values())
        raise error(f"{feature} needs the {extra} extra. Install it: pip install {wanted}")
