"""Everything that treadle raises or warns with."""


class TreadleError(Exception):
    """The base of every error that treadle raises."""


class SettingError(TreadleError, ValueError):
    """An argument, or a combination of arguments, cannot work."""


class DataError(TreadleError, ValueError):
    """The data cannot be used as given."""


class ModelError(TreadleError, RuntimeError):
    """The model, the loss or the task cannot work on the data."""


class NonFiniteError(TreadleError, ArithmeticError):
    """A loss, gradient or buffer was NaN or infinite. That update was not applied."""


class RunError(TreadleError):
    """A run folder, checkpoint or weights file cannot be read, written or resumed."""


class TreadleWarning(UserWarning):
    """The base of every warning that treadle gives."""
