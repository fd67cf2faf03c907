"""What a loss is a mean over, so that batches add up to the large batch."""
