"""The front door."""

from treadle.trainer.trainer import Trainer

__all__ = ["Trainer"]
