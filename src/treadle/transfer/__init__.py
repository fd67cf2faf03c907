"""Start from trained weights: freeze, probe, fine-tune, and reuse frozen features."""
