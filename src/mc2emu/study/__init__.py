"""Experiments: tensor files, inputs, error measures and checked runs."""
