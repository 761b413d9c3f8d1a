"""Experiments: their inputs, error measures, checked runs and comparisons."""
