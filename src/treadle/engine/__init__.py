"""The training loop, the step and evaluation, for one process in eager mode."""
