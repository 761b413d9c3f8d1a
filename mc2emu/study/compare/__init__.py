"""Algorithms against formats: measured error beside predicted time."""
