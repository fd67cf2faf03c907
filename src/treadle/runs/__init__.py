"""Run folders, checkpoints and weights files. Nothing here knows of the training loop."""
