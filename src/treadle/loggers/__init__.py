"""Send what a run measures to a CSV file, to TensorBoard or to Weights & Biases."""
