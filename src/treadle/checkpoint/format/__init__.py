"""The bytes of a checkpoint and of a run's history. Nothing is pickled."""
