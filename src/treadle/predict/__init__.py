"""Run the model on a whole set, and concatenate its outputs."""
