"""Ascend machines: their constants, the calls that they accept, and their defaults."""
