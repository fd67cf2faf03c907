"""Tensor code that runs inside the step."""
