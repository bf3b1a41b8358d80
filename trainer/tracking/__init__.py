"""A run's figures and pictures in Weights & Biases."""
