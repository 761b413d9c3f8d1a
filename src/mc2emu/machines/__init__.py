"""Ascend machines, as data."""
