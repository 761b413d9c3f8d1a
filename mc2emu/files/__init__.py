"""Tensors and traces on disk."""
