"""The built-in tasks, which turn a model and a batch into a loss, and their loss wrappers."""
