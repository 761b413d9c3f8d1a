"""Predicts a call's time on NPUs, plans its tiling and calibrates machines. It runs no ranks."""
