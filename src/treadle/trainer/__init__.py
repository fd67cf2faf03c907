"""The `Trainer`, and the code behind its methods."""

from treadle.trainer.trainer import Trainer

__all__ = ["Trainer"]
