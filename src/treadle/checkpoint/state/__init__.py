"""What a checkpoint holds, and how it is collected from a trainer and put back."""
