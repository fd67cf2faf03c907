"""Training on many processes: DDP, FSDP, and all else that knows of ranks."""
