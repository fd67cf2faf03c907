"""Save a trainer's state and restore it: in a run folder, in a file or in memory."""
