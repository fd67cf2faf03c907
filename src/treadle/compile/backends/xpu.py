"""The backend for Intel's GPUs, which has not been run."""

from treadle.compile.backends.inductor import InductorBackend

BACKEND = InductorBackend()
