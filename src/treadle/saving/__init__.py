"""Keep a trainer's state and bring it back: in a run folder, in memory, or in a file."""
