"""The record of a training run."""


class History:
    """The record of a training run."""
