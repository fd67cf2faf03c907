"""treadle trains PyTorch models."""
