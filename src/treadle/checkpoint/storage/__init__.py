"""The run folder: who writes it, which checkpoints stay, and how it is read."""
