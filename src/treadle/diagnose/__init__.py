"""Ways to see into a model and its training, none of which changes the result."""
